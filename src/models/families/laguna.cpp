// Laguna: attention with a softplus gate, whose heads and positions differ between global and sliding layers, and
// DeepSeek's experts.
#include "models/blocks.h"

namespace bitmill {
namespace {

/// A GGUF file has no list: its global layers come first in each period.
bool slides(const Settings& settings, int64_t layer) {
  constexpr const char* kPattern = "attention.sliding_window_pattern";
  if (!settings.is_gguf()) return settings.text("layer_types") == "sliding_attention";
  if (settings.count_or_zero("attention.sliding_window") == 0 || !settings.has("attention.sliding_window"))
    return false;
  return settings.is_list(kPattern) ? settings.flag(kPattern) : layer % settings.count(kPattern) != 0;
}

Branch feed_forward(Builder& model) {
  if (!model.has("ffn_gate_inp.weight")) return gated_mlp(model, read_mlp_config(model));
  RouterConfig router = read_sigmoid_router(model);
  router.shared_width = model.count("expert_shared_feed_forward_length");
  router.soft_cap = static_cast<float>(model.settings().number_or_zero("moe_router_logit_softcapping"));
  return expert_mlp(model, read_mlp_config(model, "ffn_norm", "expert_feed_forward_length"), router);
}

void describe(Builder& model) {
  const Settings& settings = model.settings();
  if (!settings.is_gguf()) settings.require("rope_parameters.full_attention.rope_theta");
  model.for_each_layer([&](int64_t layer) {
    const bool sliding = slides(settings, layer);
    AttentionConfig config{.heads = read_heads(model), .window = read_window(settings, sliding), .qk_norm = true};
    config.rotary = read_rotary(model, config.heads.dim, sliding);
    config.output_gate = Activation::softplus;
    model.add(residual(attention(model, config)));
    model.add(residual(feed_forward(model)));
  });
  read_head(model);
}

}  // namespace

std::vector<Family> laguna_families() {
  // clang-format off
  return {{
      .gguf = "laguna", .model_types = "laguna", .describe = describe,
      .settings = {
          {"context_length", "max_position_embeddings", 131072},
          {"attention.head_count", "num_attention_heads{_per_layer,}", {}, kByLayer},
          {"attention.head_count_kv", "num_key_value_heads", 8}, {"attention.key_length", "head_dim", 128},
          {"attention.sliding_window", "sliding_window", 512}, {"attention.sliding_window_pattern", "", 4},
          {"", "rope_parameters.full_attention.rope_theta"},
          {"expert_gating_func", "moe_router_score_func"}, {"expert_weights_norm", "", true},
          {"expert_weights_scale", "moe_routed_scaling_factor", 1.0}, {"", "moe_router_logit_softcapping"},
          {"", "moe_apply_router_weight_on_input", {}, 0, "false"}, {"", "norm_topk_prob", {}, 0, "true"}},
      .tensors = {
          {"attn_gate", "self_attn.g_proj"}, {"ffn_gate_inp", "mlp.gate{,.proj}"},
          {"exp_probs_b.bias", "mlp.{gate,experts}.e_score_correction_bias"},
          {"ffn_gate_shexp", "mlp.shared_expert{,s}.gate_proj"}, {"ffn_up_shexp", "mlp.shared_expert{,s}.up_proj"},
          {"ffn_down_shexp", "mlp.shared_expert{,s}.down_proj"}},
      .to_gguf = false}};
  // clang-format on
}

}  // namespace bitmill
