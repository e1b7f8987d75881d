// The ops that read weight matrices.
#pragma once

#include <compare>

#include "bitmill/activation.h"
#include "bitmill/tensor.h"
#include "ops/rows.h"
#include "ops/weights.h"

namespace bitmill {

/// Turns activation(gate) * up into activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset).
struct GateClamp {
  float limit = 0;  // 0: no clamp, and no offset
  float up_offset = 0;

  explicit operator bool() const { return limit != 0; }
  auto operator<=>(const GateClamp&) const = default;
};

/// y = activation(norm(x) W^T + bias), or for gated weights activation(gate + bias) * (up + up_bias).
///
/// With `expert_ids` [T, k], pair (t, j) uses expert `expert_ids[t][j]`. x has T rows, shared by a token's slots, or
/// T * k, one for each pair. y has T * k rows; or, with `expert_mix`, T rows, each the sum over j of
/// `expert_mix[t][j]` times the pair's result. A pair whose id is out of range gives zeros and faults the device.
struct Matmul {
  Tensor x;  // float [M, K]
  WeightView w;
  Tensor y;  // float [M, w.outputs()]
  RmsScale norm;
  Tensor bias;  // f32 [1, w.outputs()], or with expert ids a row for each expert
  Activation activation = Activation::none;
  bool accumulate = false;  // add to y, which must be f32
  Tensor expert_ids;        // i32 [T, k]
  Tensor expert_mix;        // f32 [T, k]
  bool batch_invariant = false;
  Tensor up_bias;   // like `bias`; gated weights have both or neither
  GateClamp clamp;  // only with gated weights
};

/// y[i] = scale * row `ids[i]` of the table, decoded; without `ids`, every row in order. The table has one part.
/// With `earlier`, an id of -1 - j stands for `earlier[j]`, so that a step can be queued before the host has seen the
/// tokens of the last one. An id out of range gives zeros and faults the device.
struct Embed {
  WeightView table;
  Tensor ids;  // i32 [1, M]
  Tensor y;    // float [M, K]
  float scale = 1;
  Tensor earlier;  // i32 [1, any]
};

}  // namespace bitmill
