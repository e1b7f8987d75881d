// An MLP's weights and ops: one MLP, or a stack of experts of one shape.
#pragma once

#include <optional>
#include <vector>

#include "models/blocks.h"

namespace bitmill {

/// One matrix for each expert, and their biases, if any, one expert's after another's.
struct MlpProjection {
  std::vector<WeightPart> matrices;
  VectorId bias;
};

struct MlpWeights {
  MlpProjection gate;  // empty if the MLP is not gated
  MlpProjection up;
  MlpProjection down;
};

/// Two ops, or four if gate and up differ in format.
class Mlp {
 public:
  /// The weights are listed under the names "ffn_gate", "ffn_up" and "ffn_down", each followed by `suffix`.
  Mlp(Builder& model, const MlpConfig& config, const MlpWeights& weights, const std::string& suffix = "");

  /// Emits all that reads x, and returns the op that finishes the job. `ids` and `mix` are as in `Matmul`.
  [[nodiscard]] Matmul begin(Graph& g, const Tensor& x, const RmsScale& norm, const Destination& out,
                             const Tensor& ids = {}, const Tensor& mix = {}) const;

 private:
  MlpConfig config_;
  int64_t experts_;
  int64_t width_;
  WeightId first_;              // gate and up, or gate alone, or up alone if there is no gate
  std::optional<WeightId> up_;  // if it is not in `first_`
  WeightId down_;
  VectorId gate_bias_;
  VectorId up_bias_;
  VectorId down_bias_;
};

}  // namespace bitmill
