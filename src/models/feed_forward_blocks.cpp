// The dense MLP, with or without a gate.
#include "models/blocks.h"
#include "models/mlp.h"

namespace bitmill {
namespace {

Activation activation_named(std::string_view name) {
  if (name == "silu" || name == "swish") return Activation::silu;
  if (name == "quick_gelu") return Activation::gelu_sigmoid;
  if (name == "relu2") return Activation::relu_squared;
  return name == "gelu" ? Activation::gelu_erf : Activation::gelu_tanh;
}

MlpProjection with_bias(Builder& model, const std::string& name, const WeightPart& matrix, int64_t outputs) {
  return {{matrix}, model.bias({{name, outputs}})};
}

/// Reads down, and the biases.
Branch dense_mlp(Builder& model, const MlpConfig& config, const WeightPart& gate, const WeightPart& up) {
  MlpWeights weights;
  if (config.gated) weights.gate = with_bias(model, "ffn_gate", gate, config.width);
  weights.up = with_bias(model, "ffn_up", up, config.width);
  const WeightPart down = model.matrices("ffn_down", {model.hidden(), config.width})[0];
  weights.down = with_bias(model, "ffn_down", down, model.hidden());
  return {[mlp = Mlp(model, config, weights), norm = config.norm](Graph& g, const Tensor& x, const Destination& out) {
    g.add(mlp.begin(g, x, g[norm], out));
  }};
}

}  // namespace

Activation read_activation(Builder& model) {
  const std::string name = model.settings().text("activation");
  const SettingValue& usual = model.settings().family().setting("activation").fallback;
  if (activation_named(name) != activation_named(to_text(usual))) model.state("activation", name);
  return activation_named(name);
}

MlpConfig read_mlp_config(Builder& model, const std::string& norm, std::string_view width) {
  return {model.norm(norm, model.hidden()), model.count(width), read_activation(model)};
}

Branch gated_mlp(Builder& model, const MlpConfig& config) {
  const WeightPart gate = model.matrices("ffn_gate", {config.width, model.hidden()})[0];
  return gated_mlp(model, config, gate, model.matrices("ffn_up", {config.width, model.hidden()})[0]);
}

Branch gated_mlp(Builder& model, const MlpConfig& config, const WeightPart& gate, const WeightPart& up) {
  return dense_mlp(model, config, gate, up);
}

Branch plain_mlp(Builder& model, const MlpConfig& config) {
  return dense_mlp(model, config, {}, model.matrices("ffn_up", {config.width, model.hidden()})[0]);
}

}  // namespace bitmill
