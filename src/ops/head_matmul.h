// A product in which each head has a matrix of its own.
#pragma once

#include "bitmill/tensor.h"
#include "ops/weights.h"

namespace bitmill {

/// Row i of x meets matrix i % H of a stack of H, so a token's heads are H rows. The stack has one part, and no gate.
struct HeadMatmul {
  Tensor x;  // float [M * H, K]
  WeightView w;
  Tensor y;  // float [M * H, N]
  bool batch_invariant = false;
};

}  // namespace bitmill
