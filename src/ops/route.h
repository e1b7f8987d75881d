// The choice of experts.
#pragma once

#include <cstdint>

#include "bitmill/tensor.h"

namespace bitmill {

/// Chooses k experts, best first; ties go to the lowest index. An expert's score is its share of the softmax over all
/// experts, or its logit's sigmoid. Its weight is its score, divided by `epsilon` plus the sum of the chosen scores if
/// `renormalize` is set, times `scale` and its entry in `scales`.
///
/// Experts rank by their logits. With a `choice_bias` or `groups`, which need `sigmoid`, they rank by score plus bias.
/// A group of adjacent experts ranks by the sum of its best two, and only the best `chosen_groups` take part.
///
/// With a `shared_id`, the last column of `ids` and `mix` belongs to an expert that every token gets and that takes no
/// part in the above. It has that id. Its weight is 1 or, if `shared_gated`, the sigmoid of one more column of
/// `logits`.
struct Route {
  Tensor logits;  // f32 [T, experts], at most 1,024 experts
  Tensor ids;     // i32 [T, k], k at most 32
  Tensor mix;     // f32 [T, k]
  bool sigmoid = false;
  bool renormalize = true;
  Tensor scales;           // f32 [1, candidates()]; optional
  int32_t shared_id = -1;  // negative: none
  bool shared_gated = true;
  Tensor choice_bias;  // f32 [1, candidates()]; optional
  int64_t groups = 1;  // a power of two up to 32
  int64_t chosen_groups = 1;
  float scale = 1;
  float epsilon = 0;  // only with `sigmoid`

  [[nodiscard]] bool has_shared() const { return shared_id >= 0; }
  [[nodiscard]] bool has_shared_logit() const { return has_shared() && shared_gated; }
  [[nodiscard]] bool ranks_by_score() const { return choice_bias || groups > 1; }
  [[nodiscard]] int64_t candidates() const { return logits.cols - (has_shared_logit() ? 1 : 0); }
  [[nodiscard]] int64_t chosen() const { return ids.cols - (has_shared() ? 1 : 0); }
};

}  // namespace bitmill
