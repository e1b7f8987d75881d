// Muse-Glimmer: a norm on the embedding and around each branch, gated attention with positions only where it slides,
// and capped logits.
#include "models/blocks.h"

namespace bitmill {
namespace {

constexpr int64_t kGlobalInterval = 4;

bool slides(const Builder& model, int64_t layer) {
  constexpr LayerKinds kKinds{"sliding_attention", "attention.sliding_window_pattern",
                              "attention.sliding_window_pattern"};
  const Settings& settings = model.settings();
  if (settings.is_gguf() || settings.has("layer_types")) return kKinds.is_local(settings, layer);
  return (model.layers() - 1 - layer) % kGlobalInterval != 0;
}

bool has_positions(const Builder& model, int64_t layer) {
  const Settings& settings = model.settings();
  if (settings.is_gguf()) return slides(model, layer);
  if (settings.has("layer_rope_theta")) return settings.number_or_zero("layer_rope_theta") > 0;
  return (model.layers() - 1 - layer) % kGlobalInterval != 0;
}

/// The norms of Q and K have no weights, and Q has a factor. GGUF spells both out as weights.
Branch gated_attention(Builder& model, const AttentionConfig& config) {
  AttentionWeights weights = read_attention(model, config);
  const auto uniform = [&](double value) {
    const std::vector<float> weight(config.heads.dim, static_cast<float>(value));
    return RmsWeight{model.network().weights.add(weight), weights.norm.eps};
  };
  if (!config.qk_norm) {
    weights.q_norm = uniform(model.settings().real("qk_scale_factor"));
    weights.k_norm = uniform(1);
  }
  return attention(model, config, weights);
}

void describe(Builder& model) {
  const Settings& settings = model.settings();
  const auto eps = static_cast<float>(model.real("attention.layer_norm_rms_epsilon"));
  const auto post_eps = static_cast<float>(settings.real("post_norm_eps"));
  AttentionConfig config{.heads = read_heads(model), .qk_norm = settings.is_gguf()};
  config.output_gate = Activation::sigmoid;
  const Rotary rotary = read_rotary(model, config.heads.dim);
  model.add({[eps](Graph& g, const Tensor& x) { g.add(Norm{.x = x, .y = x, .eps = eps}); }});
  model.for_each_layer([&](int64_t layer) {
    config.window = read_window(settings, slides(model, layer));
    config.rotary = has_positions(model, layer) ? rotary : Rotary();
    const Branch mix = gated_attention(model, config);
    model.add(PostNorm(model, "post_attention_norm", 1, post_eps).after(mix));
    const Branch mlp = gated_mlp(model, read_mlp_config(model));
    model.add(PostNorm(model, "post_ffw_norm", 1, post_eps).after(mlp));
  });
  // The head has no bias, so the factor on the logits can go into the norm before it.
  model.network().head_norm = model.norm("output_norm", model.hidden(), static_cast<float>(model.real("logit_scale")));
  model.network().logit_cap = static_cast<float>(model.real("final_logit_softcapping"));
  model.read_output();
}

}  // namespace

std::vector<Family> muse_glimmer_families() {
  // clang-format off
  return {{
      .gguf = "muse-glimmer", .model_types = "muse_glimmer{,_text}", .describe = describe,
      .settings = {
          {"context_length", "max_position_embeddings", 131072},
          {"activation", "hidden_activation", "silu", kFixedInGguf, kActivations},
          {"attention.head_count_kv", "num_key_value_heads", 2}, {"attention.key_length", "head_dim", 128},
          {"attention.layer_norm_rms_epsilon", "rms_norm_eps", 1e-5}, {"", "post_norm_eps", 1e-8},
          {"attention.sliding_window", "sliding_window", 2048},
          {"attention.sliding_window_pattern", "", kGlobalInterval},
          {"", "layer_rope_theta"}, {"", "qk_scale_factor", 3.87},
          {"logit_scale", "output_multiplier", 0.19611613513818404},
          {"final_logit_softcapping", "final_logit_softcapping", 20.0}},
      .tensors = {
          {"attn_gate", "self_attn.gate_proj"}, {"post_attention_norm", "post_attention_layernorm"},
          {"ffn_norm", "pre_feedforward_layernorm"}, {"post_ffw_norm", "post_feedforward_layernorm"}},
      .rewrites = {
          {kHf, Change::less_one, "{attn,post_attention,ffn,post_ffw}_norm"},
          {kGguf, Change::paired_rows, "attn_{q,k}"}},
      .to_gguf = false}};
  // clang-format on
}

}  // namespace bitmill
