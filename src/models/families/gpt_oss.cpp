// gpt-oss: attention with sinks and a window in every other layer, and experts with biases and a clamped gate.
#include <algorithm>

#include "models/blocks.h"

namespace bitmill {
namespace {

void describe(Builder& model) {
  const Settings& settings = model.settings();
  if (!settings.is_gguf()) settings.require("rope.scaling.type");
  AttentionConfig config{.heads = read_heads(model)};
  config.rotary = read_rotary(model, config.heads.dim);
  model.for_each_layer([&](int64_t layer) {
    config.window = read_window(settings, layer % 2 == 0);
    AttentionWeights weights = read_attention(model, config);
    weights.sinks = model.vector("attn_sinks.weight", config.heads.queries);
    model.add(residual(attention(model, config, weights)));

    const MlpConfig mlp{.norm = model.norm("post_attention_norm", model.hidden()),
                        .width = model.count("expert_feed_forward_length"),
                        .activation = Activation::gelu_sigmoid,
                        .clamp = {static_cast<float>(settings.real("swiglu_limit")), 1}};
    model.add(residual(expert_mlp(model, mlp)));
  });
  read_head(model);
}

/// Experts in floats are bare parameters, [inputs, outputs]. In MXFP4 they lie as MLX has them, whoever wrote the
/// folder.
bool has_experts_as_mlx(const Checkpoint& checkpoint) {
  return std::ranges::any_of(checkpoint.tensors(),
                             [](const StoredTensor& tensor) { return tensor.name.ends_with(".down_proj.weight"); });
}

}  // namespace

std::vector<Family> gpt_oss_families() {
  // clang-format off
  const Family folder{
      .gguf = "gpt-oss", .model_types = "gpt_oss", .describe = describe,
      .settings = {
          {"context_length", "max_position_embeddings", 131072}, {"attention.key_length", "head_dim", 64},
          {"attention.layer_norm_rms_epsilon", "rms_norm_eps", 1e-5}, {"attention.sliding_window", "sliding_window", 128},
          {"rope.freq_base", "rope_theta", 150000.0, kAmongRope},
          {"expert_feed_forward_length", "intermediate_size"}, {"expert_used_count", "num_experts_per_tok", 4},
          {"", "swiglu_limit", 7.0}, {"", "swiglu_alpha", {}, 0, "1.702"}},
      .tensors = {
          {"attn_sinks.weight", "self_attn.sinks"}, {"post_attention_norm", "post_attention_layernorm"},
          {"ffn_gate_inp", "mlp.router"}, {"ffn_gate_up_exps.bias", "mlp.experts.gate_up_proj_bias"},
          {"ffn_gate_exps", "mlp.experts.gate_proj"}, {"ffn_up_exps", "mlp.experts.up_proj"},
          {"ffn_down_exps.bias", "mlp.experts.down_proj{_bias,.bias}"}},
      .rewrites = {
          {kHf, Change::transposed, "ffn_{gate_up,down}_exps"},
          {kHf | kMlx, Change::alternating_rows, "ffn_gate_up_exps"}},
      .converted_by_mlx = has_experts_as_mlx, .to_gguf = false};
  // clang-format on

  // The models were trained with YaRN's bounds not rounded, which their GGUF files do not record.
  Family file = folder;
  file.model_types = "";
  file.settings.push_back({"rope.scaling.yarn_truncate", "rope_scaling.truncate", false});
  return {file, folder};
}

}  // namespace bitmill
