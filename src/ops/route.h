// The choice of experts.
#pragma once

#include <cstdint>

#include "bitmill/tensor.h"

namespace bitmill {

/// Chooses the k experts with the highest logits, best first; ties go to the lowest index. Their weights are the
/// softmax over all experts, or each logit's sigmoid; `renormalize` makes the chosen ones sum to 1.
///
/// With a `shared_id`, the last column of each tensor belongs to an expert that every token gets and that takes no part
/// in the above: it has that id, and its weight is its logit's sigmoid.
struct Route {
  Tensor logits;  // f32 [T, experts], at most 1,024 experts
  Tensor ids;     // i32 [T, k], k at most 32
  Tensor mix;     // f32 [T, k]
  bool sigmoid = false;
  bool renormalize = true;
  Tensor scales;           // f32 [1, candidates()]: multiplies each chosen expert's weight, last of all; optional
  int32_t shared_id = -1;  // negative: none

  [[nodiscard]] bool has_shared() const { return shared_id >= 0; }
  [[nodiscard]] int64_t candidates() const { return logits.cols - (has_shared() ? 1 : 0); }
  [[nodiscard]] int64_t chosen() const { return ids.cols - (has_shared() ? 1 : 0); }
};

}  // namespace bitmill
