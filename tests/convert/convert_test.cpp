// What the program cannot show on one machine: the other instruction set.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <iterator>
#include <random>

#include "base/error.h"
#include "base/half.h"
#include "quant/encoder.h"

namespace bitmill::convert {
namespace {

template <class T>
std::string encoded(const std::vector<T>& weights, const char* from, const Format& to, EncodeBlocks blocks) {
  const Matrix source{find_format(from), 1, std::ssize(weights), {reinterpret_cast<const std::byte*>(weights.data())}};
  const Matrix result{&to, 1, source.cols};
  std::string bytes(result.bytes(), 'x');
  Streams streams{reinterpret_cast<std::byte*>(bytes.data())};
  for (int s = 1; s < kMaxStreams; ++s) streams[s] = streams[s - 1] + result.row_bytes(s - 1);
  WeightEncoder(to, blocks).encode(source, streams);
  return bytes;
}

template <class T>
std::string bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

TEST(WeightEncoder, EveryInstructionSetWritesTheSameBytes) {
  if (fastest_block_encoder() == encode_blocks_plain) GTEST_SKIP() << "this processor has only the portable encoder";
  std::mt19937 random(1);
  std::vector<float> weights(11 * 256);  // which leaves lanes to spare
  for (float& weight : weights) weight = 0.05F * std::student_t_distribution<float>(4)(random);
  for (const Format& format : all_formats()) {
    if (format.read_only) continue;
    EXPECT_TRUE(encoded(weights, "F32", format, encode_blocks_plain) ==
                encoded(weights, "F32", format, fastest_block_encoder()))
        << format.name;
  }
}

TEST(WeightEncoder, ConvertsFloatsAsTheScalarCodeDoes) {
  std::vector<uint16_t> halves, rounded, rounded_to_bf16;
  std::vector<float> widened, between;
  for (uint32_t bits = 0; bits < 1U << 16; ++bits) {
    if ((bits & 0x7FFFU) >= 0x7BFFU) continue;
    halves.push_back(bits);
    widened.push_back(f16_to_float(bits));
    const float tie = (widened.back() + f16_to_float(bits + 1)) / 2;
    between.insert(between.end(), {tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * tie)});
  }
  for (const float value : between) {
    rounded.push_back(float_to_f16(value));
    rounded_to_bf16.push_back(float_to_bf16(value));
  }
  for (const EncodeBlocks blocks : {&encode_blocks_plain, fastest_block_encoder()}) {
    EXPECT_TRUE(encoded(halves, "F16", *find_format("F32"), blocks) == bytes_of(widened));
    EXPECT_TRUE(encoded(between, "F32", *find_format("F16"), blocks) == bytes_of(rounded));
    EXPECT_TRUE(encoded(between, "F32", *find_format("BF16"), blocks) == bytes_of(rounded_to_bf16));
  }
}

}  // namespace
}  // namespace bitmill::convert
