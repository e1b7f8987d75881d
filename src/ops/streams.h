// The ops of a network with several residual streams. A row holds its S streams of D elements side by side.
#pragma once

#include <cstdint>

#include "bitmill/tensor.h"
#include "ops/rows.h"

namespace bitmill {

/// RMSNorm of each stream alone, with its own share of the weight. y may be x.
struct NormStreams {
  Tensor x;  // f32 [M, S * D]
  Tensor y;
  RmsScale norm;  // its weight is [1, S * D]
  int64_t streams = 1;
};

/// y = the sum over the streams of sigmoid(gates) * x.
struct MixStreams {
  Tensor x;  // f32 [M, S * D]
  Tensor gates;
  Tensor y;  // f32 [M, D]
};

/// Stream s of y = scale * sigmoid(gates[s]) * x.
struct WriteStreams {
  Tensor x;      // f32 [M, D]
  Tensor gates;  // f32 [M, S]
  Tensor y;      // f32 [M, S * D]
  float scale = 1;
  bool accumulate = false;  // add to y
};

/// y[s] = sign(d) * sqrt(max(|d|, kLeastMatch)), where d is the dot product of stream s of a and of b, over sqrt(D).
struct MatchStreams {
  static constexpr float kLeastMatch = 1e-6F;

  Tensor a;  // f32 [M, S * D]
  Tensor b;
  Tensor y;  // f32 [M, S]
};

}  // namespace bitmill
