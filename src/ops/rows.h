// The ops that work on each row alone, with no weight matrix.
#pragma once

#include <cstdint>
#include <limits>

#include "bitmill/activation.h"
#include "bitmill/tensor.h"

namespace bitmill {

/// `x * weight / sqrt(mean(x^2) + eps)` as a step inside another op. Absent when `weight` is.
struct RmsScale {
  Tensor weight;  // f32 [1, width]
  float eps = 0;

  explicit operator bool() const { return static_cast<bool>(weight); }
};

/// y[i] = x[ids[i]]. An id out of range gives zeros and faults the device.
struct GatherRows {
  Tensor x;    // float [any, D]
  Tensor ids;  // i32 [1, M]
  Tensor y;    // float [M, D]
};

/// y = scale * activation(input_scale * a) * b + c, where b and c are optional. An input with one row is broadcast.
/// y may be any of the inputs.
struct Elementwise {
  Tensor a;  // all float [M, D]
  Tensor b;
  Tensor c;
  Tensor y;
  Activation activation = Activation::none;
  float scale = 1;
  float input_scale = 1;
  /// 1, or a multiple of 16: each element of a stands for this many adjacent columns, as a gate does for a head.
  int64_t a_repeat = 1;
  float lowest = -std::numeric_limits<float>::infinity();  // the result is clamped to these
  float highest = std::numeric_limits<float>::infinity();
};

/// s = x + addend * addend_scale; sum = s; y = normalised(s) * weight + bias. All but x and y are optional.
/// `sum` and `y` may each be x or the addend.
struct Norm {
  Tensor x;       // float [M, D]
  Tensor y;       // float [M, D]
  Tensor weight;  // float [1, D]
  Tensor bias;    // float [1, D]
  float eps = 0;
  bool centered = false;  // LayerNorm if set, else RMSNorm
  Tensor addend;          // float [M, D]
  Tensor addend_scale;    // float [1, D]
  Tensor sum;             // float [M, D]
};

/// Over each row. y may be x.
struct Softmax {
  Tensor x;  // float [M, D]
  Tensor y;
};

}  // namespace bitmill
