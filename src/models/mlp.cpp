#include "models/mlp.h"

#include "base/error.h"

namespace bitmill {

Mlp::Mlp(Builder& model, const MlpConfig& config, const MlpWeights& weights, const std::string& suffix)
    : config_(config),
      experts_(std::ssize(weights.up.matrices)),
      width_(config.width),
      gate_bias_(weights.gate.bias),
      up_bias_(weights.up.bias),
      down_bias_(weights.down.bias) {
  const auto list = [&](const char* name, const MlpProjection& projection) {
    return model.weights(name + suffix, {.parts = projection.matrices, .experts = experts_});
  };
  const std::vector<WeightPart>& gates = weights.gate.matrices;
  const std::vector<WeightPart>& ups = weights.up.matrices;
  if (!config.gated) {
    first_ = list("ffn_up", weights.up);
  } else if (gates[0].format == ups[0].format && bool(gate_bias_) == bool(up_bias_)) {
    WeightRecipe both{.experts = experts_, .gated = true};
    for (int64_t e = 0; e < experts_; ++e) both.parts.insert(both.parts.end(), {gates[e], ups[e]});
    first_ = model.weights("ffn_gate" + suffix, std::move(both));
  } else if (config.clamp) {
    fail(ErrorKind::unsupported, "{}: ffn_gate{} and ffn_up{} must have one format, and both a bias or neither",
         model.checkpoint().path().string(), suffix, suffix);
  } else {
    first_ = list("ffn_gate", weights.gate);
    up_ = list("ffn_up", weights.up);
  }
  down_ = list("ffn_down", weights.down);
}

Matmul Mlp::begin(Graph& g, const Tensor& x, const RmsScale& norm, const Destination& out, const Tensor& ids,
                  const Tensor& mix) const {
  const auto rows_of = [&](VectorId bias) { return bias ? in_rows_of(g[bias], bias.size / experts_) : Tensor(); };
  const Tensor inner = g.activation(x.rows * (ids ? ids.cols : 1), width_);
  Matmul first{.x = x,
               .w = g[first_],
               .y = inner,
               .norm = norm,
               .bias = rows_of(config_.gated ? gate_bias_ : up_bias_),
               .expert_ids = experts_ > 1 ? ids : Tensor()};
  if (up_) {
    Matmul up = first;
    up.w = g[*up_];
    up.y = g.activation(inner.rows, width_);
    up.bias = rows_of(up_bias_);
    g.add(first);
    g.add(up);
    g.add(Elementwise{.a = inner, .b = up.y, .y = inner, .activation = config_.activation});
  } else {
    first.activation = config_.activation;
    first.clamp = config_.clamp;
    if (config_.gated) first.up_bias = rows_of(up_bias_);
    g.add(first);
  }
  return {.x = inner,
          .w = g[down_],
          .y = out.y,
          .bias = rows_of(down_bias_),
          .accumulate = out.accumulate,
          .expert_ids = ids,
          .expert_mix = mix};
}

}  // namespace bitmill
