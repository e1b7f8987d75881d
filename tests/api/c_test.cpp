// What the C interface adds to the C++ one: statuses, null pointers and structs that grow.
#include <gtest/gtest.h>

#include <unistd.h>

#include <array>
#include <filesystem>
#include <fstream>

#include "bitmill/bitmill.h"

namespace {

class C : public testing::Test {
 protected:
  void SetUp() override { ASSERT_EQ(bitmill_context_create("ref", 0, &context), BITMILL_OK); }
  void TearDown() override { bitmill_context_free(context); }

  bitmill_context* context = nullptr;
  float x = 3, y = 0, other = 5;
  const bitmill_tensor in{&x, BITMILL_F32, 1, 1}, out{&y, BITMILL_F32, 1, 1};
};

TEST_F(C, AStructFromAnOlderHeaderGetsTheDefaultsOfLaterFields) {
  bitmill_elementwise_options options = BITMILL_ELEMENTWISE_OPTIONS_INIT;
  options.times = {&other, BITMILL_F32, 1, 1};
  options.scale = 2;
  ASSERT_EQ(bitmill_elementwise(context, in, out, &options), BITMILL_OK);
  EXPECT_EQ(y, 30);
  options.size = offsetof(bitmill_elementwise_options, activation);
  ASSERT_EQ(bitmill_elementwise(context, in, out, &options), BITMILL_OK);
  EXPECT_EQ(y, 15);
  ASSERT_EQ(bitmill_elementwise(context, in, out, nullptr), BITMILL_OK);
  EXPECT_EQ(y, 3);
}

TEST_F(C, AStructFromANewerHeaderOrFromNoneIsRefused) {
  bitmill_elementwise_options options{};
  EXPECT_EQ(bitmill_elementwise(context, in, out, &options), BITMILL_INVALID_ARGUMENT);
  EXPECT_STREQ(bitmill_last_error(), "a struct has the size 0; start from its _INIT macro");
  options.size = sizeof options + 8;
  EXPECT_EQ(bitmill_elementwise(context, in, out, &options), BITMILL_UNSUPPORTED);
  EXPECT_EQ(y, 0);
}

// A later field would otherwise land in an older caller's padding, which holds anything.
TEST_F(C, NoStructEndsInPadding) {
#define EXPECT_ENDS_WITH(type, field) EXPECT_EQ(offsetof(type, field) + sizeof(type::field), sizeof(type))
  EXPECT_ENDS_WITH(bitmill_weight_data, column_order);
  EXPECT_ENDS_WITH(bitmill_matmul_options, accumulate);
  EXPECT_ENDS_WITH(bitmill_route_options, renormalize);
  EXPECT_ENDS_WITH(bitmill_elementwise_options, scale);
  EXPECT_ENDS_WITH(bitmill_norm_options, eps);
  EXPECT_ENDS_WITH(bitmill_rope_options, magnitude);
  EXPECT_ENDS_WITH(bitmill_attention_options, soft_cap);
  EXPECT_ENDS_WITH(bitmill_cache_options, int8);
  EXPECT_ENDS_WITH(bitmill_model_options, gpu_memory);
  EXPECT_ENDS_WITH(bitmill_generate_options, lora);
}

TEST_F(C, AFailureLeavesNoHandle) {
  bitmill_context* made = context;
  EXPECT_EQ(bitmill_context_create("abacus", 0, &made), BITMILL_INVALID_ARGUMENT);
  EXPECT_TRUE(std::string(bitmill_last_error()).starts_with("unknown device 'abacus'"));
  EXPECT_EQ(made, nullptr);
  EXPECT_EQ(bitmill_context_create("cuda:999", 0, &made), BITMILL_DEVICE_ERROR);
  bitmill_buffer* buffer = nullptr;
  EXPECT_EQ(bitmill_buffer_create(context, int64_t{1} << 60, &buffer), BITMILL_OUT_OF_MEMORY);
  bitmill_file* file = nullptr;
  EXPECT_EQ(bitmill_file_open("absent.gguf", &file), BITMILL_BAD_FILE);
}

TEST_F(C, NullIsAnErrorAndNoCrash) {
  bitmill_weight* weight = nullptr;
  const bitmill_weight_data no_format = BITMILL_WEIGHT_DATA_INIT;
  for (const bitmill_status status : {
           bitmill_context_create("ref", 0, nullptr),
           bitmill_softmax(nullptr, in, out),
           bitmill_softmax(context, BITMILL_NO_TENSOR, out),
           bitmill_matmul(context, in, nullptr, out, nullptr),
           bitmill_weight_prepare(context, nullptr, &weight),
           bitmill_weight_prepare(context, &no_format, &weight),
           bitmill_weight_prepare_joined(context, nullptr, 2, BITMILL_GATE_UP, &weight),
           bitmill_upload(context, nullptr, &x, 4),
           bitmill_paged_attention(context, in, in, in, out, nullptr, nullptr, nullptr),
       }) {
    EXPECT_EQ(status, BITMILL_INVALID_ARGUMENT);
  }
}

TEST_F(C, FromAFileThroughABufferAndBack) {
  const std::string path = testing::TempDir() + std::to_string(getpid()) + ".safetensors";
  const std::string header = R"({"w":{"dtype":"F32","shape":[2,1,2],"data_offsets":[0,16]}}     )";
  const uint64_t header_bytes = header.size();
  const std::array<float, 4> stored{1, 2, 3, 4};
  (std::ofstream(path).write(reinterpret_cast<const char*>(&header_bytes), 8) << header)
      .write(reinterpret_cast<const char*>(stored.data()), sizeof stored);
  bitmill_file* file = nullptr;
  ASSERT_EQ(bitmill_file_open(path.c_str(), &file), BITMILL_OK) << bitmill_last_error();
  std::filesystem::remove(path);
  EXPECT_STREQ(bitmill_file_name(file, 0), "w");
  EXPECT_EQ(bitmill_file_name(file, 1), nullptr);
  bitmill_weight_data data = BITMILL_WEIGHT_DATA_INIT;
  EXPECT_NE(bitmill_file_weight(file, "v", &data), BITMILL_OK);
  ASSERT_EQ(bitmill_file_weight(file, "w", &data), BITMILL_OK);
  EXPECT_STREQ(data.format, "F32");

  bitmill_weight *stack = nullptr, *second = nullptr;
  bitmill_buffer* buffer = nullptr;
  ASSERT_EQ(bitmill_weight_prepare(context, &data, &stack), BITMILL_OK);
  bitmill_file_free(file);
  std::array<int64_t, 3> shape{};
  EXPECT_EQ(bitmill_weight_shape(stack, shape.data()), BITMILL_OK);
  EXPECT_EQ(shape, (std::array<int64_t, 3>{2, 1, 2}));
  ASSERT_EQ(bitmill_weight_expert(stack, 1, &second), BITMILL_OK);
  bitmill_weight_free(stack);
  ASSERT_EQ(bitmill_buffer_create(context, 8, &buffer), BITMILL_OK);
  EXPECT_EQ(bitmill_dequantize(context, second, {bitmill_buffer_data(buffer), BITMILL_F32, 1, 2}), BITMILL_OK);
  std::array<float, 2> row{};
  EXPECT_EQ(bitmill_download(context, row.data(), bitmill_buffer_data(buffer), 8), BITMILL_OK);
  EXPECT_EQ(row, (std::array<float, 2>{3, 4}));
  EXPECT_STREQ(bitmill_context_device(context), "ref");
  bitmill_weight_free(second);
  bitmill_buffer_free(buffer);
}

}  // namespace
