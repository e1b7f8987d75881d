// DeepSeek V3 and R1, Kimi K2 and GLM-4.7-Flash: latent attention, and after a few dense layers experts with a sigmoid
// router and a shared one.
#include <algorithm>
#include <cmath>

#include "models/latent_attention_block.h"

namespace bitmill {
namespace {

/// YaRN's magnitude for all dimensions goes, squared, into the scale of the scores. GGUF stores a tenth of its weight,
/// and takes the rotary dimensions to need no more.
void read_positions(Builder& model, LatentConfig& c) {
  const Settings& settings = model.settings();
  c.rotary = read_rotary(model, c.rotary_dim);
  c.rotary.adjacent = settings.flag("rope_interleave");
  double magnitude = 1;
  const double weight = settings.number_or_zero("rope.scaling.yarn_log_multiplier") * (settings.is_gguf() ? 1 : 0.1);
  if (weight > 0 && !model.inventory().rotary->kind.empty()) {
    magnitude += weight * std::log(std::max(settings.real("rope.scaling.factor"), 1.0));
    if (settings.is_gguf()) c.rotary.magnitude = static_cast<float>(settings.real("rope.scaling.yarn_attn_factor", 1));
  }
  c.scale = static_cast<float>(magnitude * magnitude / std::sqrt(static_cast<double>(c.plain_dim + c.rotary_dim)));
}

LatentConfig read_latent_config(Builder& model) {
  const Settings& settings = model.settings();
  LatentConfig c{.heads = model.count("attention.head_count"),
                 .latent = model.count("attention.kv_lora_rank"),
                 .rotary_dim = model.count("rope.dimension_count"),
                 .eps = 1e-6F};  // as in transformers, whatever the model's other norms have
  settings.support("attention.kv_lora_rank", c.latent % 32 == 0 && c.latent <= 512, "multiples of 32 up to 512");
  // In a GGUF file that has them, the keys without "_mla" describe the cache.
  const bool is_older_gguf = settings.is_gguf() && !settings.has("attention.key_length_mla");
  c.value_dim = settings.count(is_older_gguf ? "attention.value_length" : "attention.value_length_mla");
  const char* key = is_older_gguf ? "attention.key_length" : "attention.key_length_mla";
  c.plain_dim = settings.is_gguf() ? settings.count(key) - c.rotary_dim : settings.count("qk_nope_head_dim");
  if (c.plain_dim < 1) settings.refuse(key, "leaves no room beside the rotary dimensions");
  read_positions(model, c);
  return c;
}

Branch feed_forward(Builder& model) {
  const Settings& settings = model.settings();
  if (!model.has("ffn_gate_inp.weight")) return gated_mlp(model, read_mlp_config(model));
  // GGUF files of GLM-4.7-Flash may not name their scores, but only sigmoids come with this bias.
  if (!settings.has("expert_gating_func") && !model.has("exp_probs_b.bias")) {
    settings.refuse("expert_gating_func", "is missing, so the router is DeepSeek V2's, which is not supported",
                    ErrorKind::unsupported);
  }
  const MlpConfig mlp = read_mlp_config(model, "ffn_norm", "expert_feed_forward_length");
  RouterConfig router = read_sigmoid_router(model);
  router.shared_width = mlp.width * settings.count_or_zero("expert_shared_count");
  if (settings.is_gguf()) {
    router.renormalize = router.renormalize && settings.has("expert_weights_norm");
    // Files from before llama.cpp stored the groups lack them. DeepSeek's own models are known by their size.
    if (!settings.has("expert_group_count") && settings.count("expert_count") == 256 && model.layers() == 61) {
      router.groups = 8;
      router.chosen_groups = 4;
    }
  }
  return expert_mlp(model, mlp, router);
}

void describe(Builder& model) {
  const LatentConfig config = read_latent_config(model);
  model.for_each_layer([&](int64_t /*layer*/) {
    model.add(residual(latent_attention(model, config)));
    model.add(residual(feed_forward(model)));
  });
  read_head(model);
}

void describe_head(Builder& model) {
  model.add(residual(latent_attention(model, read_latent_config(model))));
  model.add(residual(feed_forward(model)));
  model.skip("nextn.embed_tokens.weight");  // copies of the model's own
  model.skip("nextn.shared_head_head.weight");
}

}  // namespace

std::vector<Family> deepseek_families() {
  // clang-format off
  const Family gguf{
      .gguf = "deepseek2", .describe = describe,
      .settings = {
          {"attention.q_lora_rank", "q_lora_rank", 1536}, {"attention.kv_lora_rank", "kv_lora_rank", 512},
          {"attention.key_length_mla", ""}, {"", "qk_nope_head_dim", 128},
          {"attention.value_length_mla", "v_head_dim", 128},
          {"rope.dimension_count", "qk_rope_head_dim", 64, 0, "{32,64}"}, {"", "rope_interleave", true},
          {"expert_count", "{n_routed_experts,num_local_experts}"}, {"expert_shared_count", "n_shared_experts", 1},
          {"", "topk_method", {}, 0, "noaux_tc"}, {"attention.temperature_scale", "", {}, 0, "0"}},
      .tensors = {
          {"attn_q_a", "self_attn.q_a_proj"}, {"attn_q_a_norm", "self_attn.q_a_layernorm"},
          {"attn_q_b", "self_attn.q_b_proj"}, {"attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"},
          {"attn_kv_a_norm", "self_attn.kv_a_layernorm"}, {"attn_kv_b", "self_attn.kv_b_proj"},
          {"attn_k_b", "self_attn.embed_q"}, {"attn_v_b", "self_attn.unembed_out"},
          {"nextn.eh_proj", "eh_proj"}, {"nextn.enorm", "enorm"}, {"nextn.hnorm", "hnorm"},
          {"nextn.shared_head_norm", "shared_head.norm"}, {"nextn.shared_head_head", "shared_head.head"},
          {"nextn.embed_tokens", "embed_tokens"}},
      .to_gguf = false, .describe_head = describe_head};

  // Folders differ in what they mean by a setting that they leave out.
  Family deepseek = gguf;
  deepseek.model_types = "{deepseek_v3,kimi_k2}";
  deepseek.wrapper = "kimi_k25";
  deepseek.settings.insert(deepseek.settings.end(), {
      {"expert_weights_scale", "routed_scaling_factor", 2.5},
      {"expert_group_count", "n_group", 8}, {"expert_group_used_count", "topk_group", 4}});

  Family glm = gguf;
  glm.model_types = "glm4_moe_lite";
  glm.settings.insert(glm.settings.end(), {
      {"context_length", "max_position_embeddings", 202752}, {"attention.layer_norm_rms_epsilon", "rms_norm_eps", 1e-5},
      {"attention.q_lora_rank", "q_lora_rank", 768}, {"", "qk_nope_head_dim", 192},
      {"attention.value_length_mla", "v_head_dim", 256}, {"expert_weights_scale", "routed_scaling_factor", 1.8}});
  // clang-format on
  return {gguf, deepseek, glm};
}

}  // namespace bitmill
