// How far a device's results may be from the reference's.
#pragma once

#include <string>
#include <vector>

#include "bitmill/tensor.h"
#include "ops/device.h"

namespace bitmill::selftest {

// Relative L2 errors.
constexpr double kExact = 0;
constexpr double kF32Rounding = 0x1p-23;
constexpr double kF32Tolerance = 1e-5;

/// What a device multiplies quantized weights by.
enum class Arithmetic { exact, int8, half };

Arithmetic arithmetic_of(const Device& device);
/// `outliers`: x has values of 20 deviations or more.
double matmul_tolerance(Arithmetic arithmetic, const Format& weights, DType x, bool outliers);
double attention_tolerance(KvType type);
/// For the output of a few layers of a model.
double model_tolerance(Arithmetic arithmetic);
/// What storing a result in this type adds.
double rounding_of(DType type);

/// The values of a result as they were read back.
struct Observation {
  std::string name;
  int64_t cols = 0;
  double tolerance = 0;
  std::vector<float> values;
};

struct Comparison {
  double error = 0;
  std::string failure;  // empty if there is none
};

/// The whole must be within the tolerance, and no single value may be far outside it, measured against its own row:
/// one wrong value, or a wrong row beside much larger ones, would hide in the whole.
Comparison compare(const Observation& got, const Observation& expected);

}  // namespace bitmill::selftest
