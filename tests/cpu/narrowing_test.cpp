#include "backends/cpu/narrowing.h"

#include <gtest/gtest.h>

#include "cpu/same_bits.h"
#include "selftest/random.h"

namespace bitmill {
namespace {

TEST(Narrowing, KeepsEveryBitOrLeavesTheWeightsAlone) {
  constexpr int64_t kRows = 7, kCols = 300;
  const cpu::Kernels kernels = cpu::all_levels().back().kernels();
  selftest::Random random(1);
  for (const auto& [type, name] : {std::pair{DType::f16, "F16"}, {DType::bf16, "BF16"}}) {
    std::vector<float> values = random.normals(2 * kRows * kCols);
    std::vector<uint16_t> halves(values.size());
    kernels.convert({values.data()}, {halves.data(), type}, std::ssize(values));
    kernels.convert({halves.data(), type}, {values.data()}, std::ssize(values));
    values[1] = type == DType::bf16 ? 0x1p100F : 0x1p-24F;
    const Matrix both{find_format("F32"), 2 * kRows, kCols, {reinterpret_cast<const std::byte*>(values.data())}};
    int consumed = 0;
    const WeightSource source{.parts = {both.row_range(0, kRows), both.row_range(kRows, kRows)},
                              .consumed = [&](const Matrix&) { ++consumed; }};

    const std::optional<cpu::NarrowedWeights> narrow = cpu::narrowed(kernels, source);
    ASSERT_TRUE(narrow);
    std::vector<float> decoded(values.size());
    for (int64_t row = 0; row < 2 * kRows; ++row) {
      const Matrix& part = narrow->source.parts[row / kRows];
      EXPECT_EQ(part.format->name, name);
      decode_row(part, row % kRows, std::span(decoded).subspan(row * kCols, kCols));
    }
    EXPECT_TRUE(same_bits(decoded, values));
    EXPECT_EQ(consumed, 2);

    values.back() = 1 + 0x1p-23F;
    EXPECT_FALSE(cpu::narrowed(kernels, source));
    EXPECT_EQ(consumed, 2);
  }
}

}  // namespace
}  // namespace bitmill
