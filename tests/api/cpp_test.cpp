// What the C++ API adds to the ops: handles, checks of the caller's arrays, and attention without a cache.
#include <gtest/gtest.h>

#include <array>
#include <future>

#include "bitmill/ops.h"

namespace bitmill {
namespace {

using Floats = std::vector<float>;

class Array {
 public:
  Array(const Context& context, int64_t rows, const Floats& values)
      : context_(context),
        memory_(context.allocate(4 * std::ssize(values))),
        view_{memory_.get(), DType::f32, rows, std::ssize(values) / rows} {
    context.upload(view_.data, values.data(), 4 * std::ssize(values));
  }

  operator const Tensor&() const { return view_; }
  [[nodiscard]] void* data() const { return view_.data; }
  [[nodiscard]] Floats read() const {
    Floats values(view_.rows * view_.cols);
    context_.download(values.data(), view_.data, 4 * std::ssize(values));
    return values;
  }

 private:
  Context context_;
  std::shared_ptr<void> memory_;
  Tensor view_;
};

std::string error_of(const std::function<void()>& action, ErrorKind kind = ErrorKind::invalid_argument) {
  try {
    action();
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), kind) << error.what();
    return error.what();
  }
  return "no error";
}

constexpr std::array<float, 8> kTwoExperts{1, 2, 3, 4, 5, 6, 7, 8};

WeightData two_experts() { return {"F32", 2, 2, 2, std::as_bytes(std::span(kTwoExperts))}; }

using Api = testing::TestWithParam<std::string>;
INSTANTIATE_TEST_SUITE_P(On, Api, testing::Values("ref", "cpu", "sim"), [](const auto& one) { return one.param; });

TEST_P(Api, AnExpertOutlivesItsStackAndWeightsTheirContext) {
  std::optional<Context> context(std::in_place, GetParam());
  const Weight second = Weight::prepare(*context, two_experts()).expert(1);
  const std::shared_ptr<void> memory = context->allocate(16);
  {
    const Array x(*context, 1, {1, 10}), y(*context, 1, {0, 0});
    matmul(*context, x, second.expert(0), y);
    EXPECT_EQ(y.read(), (Floats{65, 87}));
  }
  context.reset();
  EXPECT_EQ((std::array{second.experts(), second.rows(), second.cols()}), (std::array<int64_t, 3>{1, 2, 2}));
}

TEST_P(Api, WeightsInPlaceAreNotCopied) {
  const Context context(GetParam());
  const Array stored(context, 2, {1, 0, 0, 1}), x(context, 1, {3, 5}), y(context, 1, {0, 0});
  const Weight w = Weight::in_place(context, {.format = "f32",
                                              .rows = 2,
                                              .cols = 2,
                                              .codes = {static_cast<std::byte*>(stored.data()), 16},
                                              .tensor_scale = 2});
  context.upload(stored.data(), Floats{0, 1, 1, 0}.data(), 16);
  matmul(context, x, w, y);
  EXPECT_EQ(y.read(), (Floats{10, 6}));
}

TEST_P(Api, ColumnsMayBeStoredInAnotherOrder) {
  const Context context(GetParam());
  constexpr std::array<float, 3> kStored{1, 10, 100};
  const auto prepare = [&](const std::vector<int32_t>& order) {
    return Weight::prepare(context, {"F32", 1, 1, 3, std::as_bytes(std::span(kStored)), {}, {}, 1, order});
  };
  const Array x(context, 1, {1, 2, 3}), y(context, 1, {0}), dense(context, 1, {0, 0, 0});
  const Weight w = prepare({2, 0, 1});
  matmul(context, x, w, y);
  dequantize(context, w, dense);
  EXPECT_EQ(y.read(), Floats{213});
  EXPECT_EQ(dense.read(), (Floats{10, 100, 1}));
  EXPECT_TRUE(error_of([&] { matmul(context, y, w, y); }).starts_with("matmul: "));
  for (const std::vector<int32_t>& bad : {std::vector{0, 1}, {0, 1, 1}, {0, 1, 3}, {0, -1, 2}}) {
    EXPECT_TRUE(error_of([&] { prepare(bad); }).starts_with("weights: column_order has "));
  }
}

// With keys that are all alike, a query gets the mean of the values that it sees.
TEST_P(Api, QueriesAreTheLastPositions) {
  constexpr int kKeys = 70, kHead = 16;
  const Context context(GetParam());
  Floats values;
  for (int key = 0; key < kKeys; ++key) values.insert(values.end(), kHead, static_cast<float>(key));
  const Array k(context, kKeys, Floats(values.size(), 1)), v(context, kKeys, values);
  const auto expect_means = [&](const AttentionOptions& options, const Floats& means) {
    const Floats zeros(means.size() * kHead);
    const Array q(context, std::ssize(means), zeros), y(context, std::ssize(means), zeros);
    attention(context, q, k, v, y, kHead, options);
    const Floats got = y.read();
    for (size_t i = 0; i < got.size(); ++i) ASSERT_NEAR(got[i], means[i / kHead], 1e-3 * means[i / kHead]) << i;
  };
  expect_means({}, {33.5, 34, 34.5});
  expect_means({.window = 3}, {68});
  expect_means({.causal = false}, Floats(2 * kKeys + 1, 34.5));
}

TEST_P(Api, AnEmptyBatchIsNoError) {
  const Context context(GetParam());
  const Weight w = Weight::prepare(context, two_experts()).expert(0);
  const Tensor none{nullptr, DType::f32, 0, 2};
  EXPECT_NO_THROW(matmul(context, none, w, none));
  EXPECT_NO_THROW(rms_norm(context, none, none));
  EXPECT_NO_THROW(embed(context, w, {nullptr, DType::i32, 1, 0}, none));
  EXPECT_EQ(error_of([&] { softmax(context, {}, {}); }), "softmax: x is missing");
}

TEST_P(Api, ThreadsPrepareAllocateAndMultiplyAtOnce) {
  const Context context(GetParam(), 2);
  const auto work = [&](int64_t rows) {
    for (int turn = 0; turn < 5; ++turn) {
      const Array x(context, rows, Floats(2 * rows, static_cast<float>(rows))), y(context, rows, Floats(2 * rows));
      matmul(context, x, Weight::prepare(context, two_experts()).expert(0), y);
      EXPECT_EQ(y.read().back(), 7 * rows);
    }
  };
  std::vector<std::future<void>> threads;
  for (const int64_t rows : {1, 1, 2, 40, 40}) threads.push_back(std::async(std::launch::async, work, rows));
  for (auto& thread : threads) thread.get();
}

TEST(Api, RefusesArraysThatDoNotFitTheFormat) {
  const Context context("ref");
  const std::vector<std::byte> zeros(64);
  const std::span bytes(zeros);
  const auto refusal = [&](const WeightData& data, ErrorKind kind = ErrorKind::invalid_argument) {
    return error_of([&] { Weight::prepare(context, data); }, kind);
  };
  EXPECT_EQ(refusal({"mlx-4-g64-f16", 1, 1, 128, bytes, bytes.first(4), bytes.first(4)}), "no error");
  EXPECT_EQ(refusal({"mlx-4-g32-f16", 1, 1, 128, bytes, bytes.first(4), bytes.first(4)}),
            "weights: scales has 4 bytes, but [1, 1, 128] in mlx-4-g32-f16 has 8");
  EXPECT_EQ(refusal({"mlx-4-g48-f16", 1, 1, 96}, ErrorKind::unsupported),
            "weights: the format 'mlx-4-g48-f16' is unknown");
  EXPECT_EQ(refusal({"Q4_K", 1, 1, 128, bytes}), "weights: K = 128 is not a multiple of 256, the block of Q4_K");
  EXPECT_EQ(refusal({"F32", 1, 0, 16, bytes}), "weights: the shape [1, 0, 16] is empty");
  EXPECT_THROW(Weight::prepare(context, {"F32", 1LL << 32, 1LL << 32, 16, bytes}), Error);
}

TEST(Api, RefusesWhatBelongsElsewhere) {
  const Context sim("sim"), ref("ref");
  const Weight stack = Weight::prepare(ref, two_experts());
  const Array x(ref, 1, {1, 1}), y(ref, 1, {0, 0});
  EXPECT_EQ(error_of([&] { softmax(sim, x, y); }), "softmax: x is not in the memory of sim:hopper");
  EXPECT_EQ(error_of([&] { Weight::in_place(sim, two_experts()); }),
            "weights: codes is not in the memory of sim:hopper; use prepare");
  EXPECT_EQ(error_of([&] { paged_attention(sim, {}, {}, {}, {}, PagedCache(ref, 1, 1, 16), {}); }),
            "attention: the cache was made with another context");
  EXPECT_EQ(error_of([&] { matmul(ref, x, stack, y); }),
            "matmul: the weight is a stack of 2 experts; choose among them");
  EXPECT_EQ(error_of([&] { (void)stack.expert(2); }), "weights: there is no expert 2 among 2");
}

}  // namespace
}  // namespace bitmill
