// Every instruction set that this machine has.
#include <gtest/gtest.h>

#include "backends/cpu/cpu_device.h"
#include "base/error.h"
#include "cpu/same_bits.h"
#include "ops/expect_cases.h"
#include "ops/ops.h"
#include "selftest/compare.h"
#include "selftest/random.h"

namespace bitmill {
namespace {

using selftest::Cost;
using selftest::Observation;

class Level : public testing::TestWithParam<std::string> {
 protected:
  static std::unique_ptr<Device> open(int threads) { return make_cpu_device({threads, GetParam()}); }
};

std::vector<float> multiply(Device& device, const Matrix& matrix, std::span<float> x, bool batch_invariant = false) {
  const int64_t tokens = std::ssize(x) / matrix.cols;
  std::vector<float> y(tokens * matrix.rows);
  const std::unique_ptr<Weights> weights = device.prepare({{matrix}});
  const Op op = Matmul{.x = {x.data(), DType::f32, tokens, matrix.cols},
                       .w = {weights.get()},
                       .y = {y.data(), DType::f32, tokens, matrix.rows},
                       .batch_invariant = batch_invariant};
  device.run({&op, 1}, {});
  return y;
}

/// What is wrong with the device's product, measured against one in double precision.
std::string fault_in_product(Device& device, const Matrix& matrix, std::span<float> x, double tolerance) {
  const int64_t tokens = std::ssize(x) / matrix.cols;
  Observation expected{"y", matrix.rows, tolerance, std::vector<float>(tokens * matrix.rows)};
  std::vector<float> row(matrix.cols);
  for (int64_t n = 0; n < matrix.rows; ++n) {
    decode_row(matrix, n, row);
    for (int64_t t = 0; t < tokens; ++t) {
      double sum = 0;
      for (int64_t k = 0; k < matrix.cols; ++k) sum += double{row[k]} * x[t * matrix.cols + k];
      expected.values[t * matrix.rows + n] = static_cast<float>(sum);
    }
  }
  return selftest::compare({"y", matrix.rows, tolerance, multiply(device, matrix, x)}, expected).failure;
}

/// Gives every weight, or vector, of the matrix the code `bits`.
void set_codes(const Matrix& matrix, uint32_t bits) {
  const Format& f = *matrix.format;
  auto* block = const_cast<std::byte*>(matrix.streams[f.code.stream]);  // NOLINT(*-const-cast): the test owns them
  for (int64_t i = 0; i < matrix.rows * matrix.cols / f.block; ++i, block += f.block_bytes[f.code.stream]) {
    for (int index = 0; index < f.block / f.weights_of(f.code); ++index) {
      for (int bit = 0; bit < f.code.bits(); ++bit) {
        const int low = f.code.low.width;
        const int at = bit < low ? f.code.low.position(index) + bit : f.code.high.position(index) + bit - low;
        block[at / 8] &= ~(std::byte{1} << at % 8);
        block[at / 8] |= static_cast<std::byte>(bits >> bit & 1U) << at % 8;
      }
    }
  }
}

TEST_P(Level, PassesTheTinyCases) { selftest::expect_cases_pass(*open(3), Cost::tiny); }

TEST_P(Level, PassesTheOrdinaryCases) {
  std::vector<selftest::Case> cases = selftest::find_cases(Cost::ordinary);
  std::erase_if(cases, [](const selftest::Case& test) { return test.cost == Cost::tiny; });
  ASSERT_FALSE(cases.empty());
  for (const selftest::Outcome& outcome : run_cases(*open(2), cases)) {
    EXPECT_NE(outcome.verdict, selftest::Verdict::failed) << outcome.name << ": " << outcome.message;
  }
}

TEST_P(Level, GivesATokenTheSameBitsInAnyBatch) {
  constexpr int64_t kRows = 40, kCols = 512, kTokens = 19;
  const auto device = open(1);
  selftest::Random random(2);
  std::vector<float> x = random.normals(kTokens * kCols);
  for (const Format& format : typical_formats()) {
    const selftest::RandomMatrix weights(format, kRows, kCols, 1, random);
    const std::vector<float> all = multiply(*device, weights.matrix(), x);
    for (const int64_t last : {1, 3, 8}) {
      const std::vector<float> some = multiply(*device, weights.matrix(), std::span(x).last(last * kCols));
      EXPECT_TRUE(same_bits(some, std::span(all).last(some.size()))) << format.name << ", " << last << " tokens";
    }
  }
}

// Constant activations quantize exactly, to the largest code, so the only error left would be an overflow.
TEST_P(Level, DoesNotSaturateOnExtremeCodes) {
  constexpr int64_t kCols = 256;
  const auto device = open(1);
  selftest::Random random(3);
  for (const Format& format : typical_formats()) {
    if (format.is_dense() || format.code.encoding == Encoding::e4m3) continue;
    const selftest::RandomMatrix weights(format, 16, kCols, 1, random);
    const uint32_t half = 1U << (format.code.bits() - 1);
    for (const uint32_t bits : {0U, half - 1, half, 2 * half - 1}) {
      set_codes(weights.matrix(), bits);
      for (const int64_t tokens : {1, 7}) {
        std::vector<float> x(tokens * kCols, tokens == 1 ? 127.0F : -127.0F);
        EXPECT_EQ(fault_in_product(*device, weights.matrix(), x, 1e-4), "") << format.name << ", code " << bits;
      }
    }
  }
}

TEST_P(Level, StaysWithinToleranceWithOutliers) {
  constexpr int64_t kCols = 1024, kTokens = 4;
  const auto device = open(1);
  selftest::Random random(4);
  for (const Format& format : typical_formats()) {
    const selftest::RandomMatrix weights(format, 32, kCols, 1, random);
    const double tolerance = selftest::matmul_tolerance(selftest::Arithmetic::int8, format, DType::f32, true);
    for (const float size : {20.0F, 100.0F, 1e5F}) {
      std::vector<float> x = random.normals(kTokens * kCols);
      for (size_t i = 5; i < x.size(); i += 97) x[i] = x[i] < 0 ? -size : size;
      EXPECT_EQ(fault_in_product(*device, weights.matrix(), x, tolerance), "") << format.name << ", " << size;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, Level, testing::ValuesIn(cpu_levels()), [](const auto& level) {
  std::string name = level.param;
  std::ranges::replace(name, '-', '_');
  return name;
});

/// The emulation everywhere, and the real one where there is one.
std::vector<std::string> matrix_units() {
  std::vector<std::string> levels{"amx-emulated"};
  if (cpu_levels().front() == "amx") levels.emplace_back("amx");
  return levels;
}

TEST(MatrixUnit, PassesTheTinyMatmuls) {
  std::vector<selftest::Case> cases = selftest::find_cases(Cost::tiny);
  std::erase_if(cases, [](const selftest::Case& test) {
    return test.name.find("matmul") == std::string::npos && !test.name.starts_with("experts/");
  });
  ASSERT_FALSE(cases.empty());
  for (const selftest::Outcome& outcome : run_cases(*make_cpu_device({3, "amx-emulated"}), cases)) {
    EXPECT_NE(outcome.verdict, selftest::Verdict::failed) << outcome.name << ": " << outcome.message;
  }
}

// Outliers cost int8 activations more than this tolerance, so it also shows that the unit was used.
TEST(MatrixUnit, RoundsOnlyToBf16) {
  constexpr int64_t kCols = 1280, kTokens = 37;
  selftest::Random random(5);
  std::vector<float> x = random.normals(kTokens * kCols);
  for (size_t i = 5; i < x.size(); i += 37) x[i] *= 20;
  for (const std::string& level : matrix_units()) {
    const auto device = make_cpu_device({1, level});
    for (const Format& format : typical_formats()) {
      const selftest::RandomMatrix weights(format, 37, kCols, 1, random);
      EXPECT_EQ(fault_in_product(*device, weights.matrix(), x, 3e-3), "") << level << ", " << format.name;
    }
  }
}

// Alone, such a token would be multiplied by a codebook's tiles as they are stored, which the unit cannot read.
TEST(MatrixUnit, TakesAnExpertWithOneToken) {
  constexpr int64_t kRows = 32, kCols = 256, kTokens = 49;
  selftest::Random random(7);
  std::vector<float> x = random.normals(kTokens * kCols);
  const selftest::RandomMatrix weights(*find_format("IQ2_XXS"), kRows, kCols, 1, random);
  std::vector<int32_t> ids(kTokens);
  ids.back() = 1;
  for (const std::string& level : matrix_units()) {
    const auto device = make_cpu_device({1, level});
    const std::unique_ptr<Weights> twins = device->prepare({{weights.matrix(), weights.matrix()}, 2});
    std::vector<float> y(kTokens * kRows);
    const Op op = Matmul{.x = {x.data(), DType::f32, kTokens, kCols},
                         .w = {twins.get()},
                         .y = {y.data(), DType::f32, kTokens, kRows},
                         .expert_ids = {ids.data(), DType::i32, kTokens, 1}};
    device->run({&op, 1}, {});
    EXPECT_TRUE(same_bits(y, multiply(*device, weights.matrix(), x))) << level;
  }
}

TEST(MatrixUnit, IsLeftOutOfInvariantOps) {
  constexpr int64_t kCols = 256, kTokens = 40;
  selftest::Random random(6);
  std::vector<float> x = random.normals(kTokens * kCols);
  const selftest::RandomMatrix weights(*find_format("Q4_K"), 40, kCols, 1, random);
  for (const std::string& level : matrix_units()) {
    const auto device = make_cpu_device({1, level});
    const std::vector<float> one = multiply(*device, weights.matrix(), std::span(x).last(kCols));
    for (const bool invariant : {false, true}) {
      const std::vector<float> all = multiply(*device, weights.matrix(), x, invariant);
      EXPECT_EQ(same_bits(one, std::span(all).last(one.size())), invariant) << level;
    }
  }
}

#if defined(__aarch64__) && defined(__linux__)
// Otherwise a fault in the detection would only leave out the tests above.
TEST(Levels, IncludeNeonWhereThereAreDotProducts) {
  uint64_t features = 0;
  asm("mrs %0, ID_AA64ISAR0_EL1" : "=r"(features));
  EXPECT_EQ(cpu_levels().front(), (features >> 44 & 0xF) != 0 ? "neon" : "plain");
}
#endif

TEST(Levels, AreTriedFastestFirst) {
  const std::vector<std::string> levels = cpu_levels();
  EXPECT_EQ(levels.back(), "plain");
  EXPECT_EQ(make_cpu_device({1})->description(), make_cpu_device({1, levels.front()})->description());
}

TEST(Levels, AMissingOneIsAnErrorThatListsTheOthers) {
  try {
    make_cpu_device({.level = "mmx"});
    FAIL() << "it was opened";
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), ErrorKind::device);
    EXPECT_TRUE(std::string_view(error.what()).ends_with("plain")) << error.what();
  }
}

}  // namespace
}  // namespace bitmill
