// Seeded numbers, and valid weights of any format made from its description.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ops/weights.h"

namespace bitmill::selftest {

/// SplitMix64. The standard distributions differ between libraries; these do not.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t bits();
  int32_t below(int64_t end) { return static_cast<int32_t>(bits() % end); }
  float uniform(float low, float high);
  float normal();
  std::vector<float> normals(int64_t count, float deviation = 1, float mean = 0);
  std::vector<int32_t> permutation(int64_t count);

 private:
  uint64_t state_;
};

/// Throws if there is none.
const Format& format_named(std::string_view name);

/// Weights beyond f16's range, by as much as the format's scales allow.
enum class Sizes {
  usual,
  by_row,     // rows far below it, far above it and within it, in a cycle of `kSizeCycle`
  by_column,  // every other column below it, or every other 256 if they share scales
  by_matrix,  // within it, but gate, up and each expert have a tensor scale of their own
};
constexpr int kSizeCycle = 5;
/// Each expert starts this many rows after the last: see `RandomWeights`.
constexpr int64_t kExpertStep = 3;

/// The power of two by which a weight is larger than usual.
float size_factor(const Format& format, Sizes sizes, int64_t row, int64_t column);

/// Zero-mean weights. Scales are negative wherever files have that. A large matrix repeats a pool of random blocks,
/// with an odd period, so it is made at the speed of a copy.
class RandomMatrix {
 public:
  RandomMatrix(const Format& format, int64_t rows, int64_t cols, float deviation, Random& random,
               Sizes sizes = Sizes::usual);
  RandomMatrix(RandomMatrix&&) = default;
  RandomMatrix& operator=(RandomMatrix&&) = default;

  [[nodiscard]] const Matrix& matrix() const { return matrix_; }

 private:
  std::array<std::vector<std::byte>, kMaxStreams> streams_;
  Matrix matrix_;
};

struct PartSpec {
  std::string format;
  int64_t rows = 0;
};

struct WeightSpec {
  std::vector<PartSpec> parts;  // gated: the gate, which the up part is like
  int64_t cols = 0;
  int64_t experts = 1;
  bool gated = false;
  Sizes sizes = Sizes::usual;
};

/// Weights with a deviation of 1 / sqrt(K). The experts are overlapping row ranges of one matrix: all differ, and a
/// stack of any size takes little host memory.
class RandomWeights {
 public:
  RandomWeights(const WeightSpec& spec, Random& random);

  [[nodiscard]] const WeightSource& source() const { return source_; }

 private:
  std::vector<RandomMatrix> matrices_;
  WeightSource source_;
};

}  // namespace bitmill::selftest
