// The blocks of the models from before RMSNorm and RoPE: LayerNorm, learned positions, and an MLP with no gate.
#pragma once

#include "models/blocks.h"

namespace bitmill {

class LayerNorm {
 public:
  LayerNorm(Builder& model, const std::string& name);
  LayerNorm(VectorId weight, VectorId bias, float eps) : weight_(weight), bias_(bias), eps_(eps) {}

  /// x = norm(x)
  [[nodiscard]] Block in_place() const;
  /// x += branch(norm(x))
  [[nodiscard]] Block before(const Branch& branch) const;
  /// y = norm(x)
  void emit(Graph& graph, const Tensor& x, const Tensor& y) const;

 private:
  VectorId weight_;
  VectorId bias_;
  float eps_;
};

/// x += position_embd[position]. The table's rows limit the context.
Block learned_positions(Builder& model);

/// The names of a classifier's outputs, from the config's `id2label`.
std::vector<std::string> read_labels(const Checkpoint& checkpoint, int64_t count);

/// down(activation(up(x)))
Branch plain_mlp(const Linear& up, Activation activation, const Linear& down);

}  // namespace bitmill
