#include "selftest/compare.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

namespace bitmill::selftest {
namespace {

/// Rounding errors are near enough to normal that none is this many times their deviation.
constexpr double kOutlierFactor = 16;
/// A shorter row says too little about the size of its values.
constexpr int64_t kShortestRow = 16;

double root_mean_square(std::span<const float> values) {
  double sum = 0;
  for (const double value : values) sum += value * value;
  return std::sqrt(sum / static_cast<double>(values.size()));
}

}  // namespace

Arithmetic arithmetic_of(const Device& device) {
  if (device.name() == "ref") return Arithmetic::exact;
  return device.name().starts_with("cpu") ? Arithmetic::int8 : Arithmetic::half;
}

double matmul_tolerance(Arithmetic arithmetic, const Format& weights, DType x, bool outliers) {
  if (arithmetic == Arithmetic::exact || weights.code.encoding == Encoding::f32) return kF32Tolerance;
  if (arithmetic == Arithmetic::int8 && !weights.is_dense()) return outliers ? 4e-2 : 1e-2;
  return weights.code.encoding == Encoding::bf16 && x == DType::bf16 ? 6e-3 : 1e-3;
}

double attention_tolerance(KvType type) { return type == KvType::int8 ? 2e-2 : 2e-3; }

double model_tolerance(Arithmetic arithmetic) {
  if (arithmetic == Arithmetic::exact) return 1e-3;
  return arithmetic == Arithmetic::int8 ? 4e-2 : 1e-2;
}

double rounding_of(DType type) {
  if (type == DType::f16) return 0x1p-11;
  return type == DType::bf16 ? 0x1p-8 : 0;
}

Comparison compare(const Observation& got, const Observation& expected) {
  const std::span<const float> all = expected.values;
  if (got.values.size() != all.size()) return {1, fmt::format("{} has the wrong size", got.name)};
  const double size = root_mean_square(all);
  const auto cols = static_cast<size_t>(got.cols);
  double squares = 0;
  int64_t outliers = 0;
  size_t first_outlier = 0;
  for (size_t row = 0; row < all.size(); row += cols) {
    const double row_size = got.cols < kShortestRow ? size : root_mean_square(all.subspan(row, cols));
    for (size_t i = row; i < row + cols; ++i) {
      const double error = std::abs(double{got.values[i]} - all[i]);
      squares += error * error;
      const bool near = error <= kOutlierFactor * got.tolerance * std::max<double>(row_size, std::abs(all[i]));
      if (!near && outliers++ == 0) first_outlier = i;
    }
  }
  Comparison result{squares == 0 ? 0 : std::sqrt(squares / static_cast<double>(all.size())) / size};
  if (std::isnan(result.error)) result.error = std::numeric_limits<double>::infinity();
  if (outliers > 0) {
    result.failure =
        fmt::format("{}[{}][{}] is {} and should be {}; {} of {} values are wrong", got.name, first_outlier / cols,
                    first_outlier % cols, got.values[first_outlier], all[first_outlier], outliers, all.size());
  } else if (result.error > got.tolerance) {
    result.failure = fmt::format("{} has an error of {:.2e}, over {:.2e}", got.name, result.error, got.tolerance);
  }
  return result;
}

}  // namespace bitmill::selftest
