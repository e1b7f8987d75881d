// Attention for encoders whose heads are no multiple of 16, such as the heads of 72 in SigLIP's larger models. Filling
// up the activations costs two copies, and works for weights in any format. Other heads need no copy.
#pragma once

#include <cstdint>
#include <optional>

#include "models/blocks.h"

namespace bitmill {

/// It uses the step's first cache, so one serves all layers.
class PaddedAttention {
 public:
  static bool supports(int64_t hidden, int64_t heads);

  PaddedAttention(WeightStore& weights, int64_t hidden, int64_t heads, bool causal);
  /// Half of each head's pairs turn by the first row of the rotary positions and then half by the second, or the
  /// reverse if `second_first`.
  void turn_by_two_axes(WeightStore& weights, double base, bool second_first);

  [[nodiscard]] int64_t head_dim() const { return dim_; }
  [[nodiscard]] CacheShape cache() const { return {heads_, dim_ + zeros_.size}; }
  /// `qkv` is [rows, 3 * hidden], and the result [rows, hidden]. By default the scale is 1 / sqrt(head_dim).
  [[nodiscard]] Tensor emit(Graph& graph, const Tensor& qkv, std::optional<float> scale = {}) const;
  /// output(attention(qkv(x)))
  [[nodiscard]] Branch between(const Linear& qkv, const Linear& output) const;

 private:
  int64_t heads_;
  int64_t dim_;
  bool causal_;
  VectorId zeros_;
  VectorId frequencies_;
  VectorId axes_;
};

}  // namespace bitmill
