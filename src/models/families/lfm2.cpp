// LFM2 and LFM2.5, dense or with experts: gated short convolutions in most layers, and attention in the rest. LFM3 adds
// a norm after each branch, a gate on each head of attention, and layers with a window.
#include "models/blocks.h"

namespace bitmill {
namespace {

bool is_lfm3(const Builder& model) { return model.settings().family().gguf == "lfm3"; }

Branch mixer(Builder& model, int64_t layer) {
  if (model.has("shortconv.conv.weight")) return gated_convolution(model);
  const Settings& settings = model.settings();
  AttentionConfig config{.heads = read_heads(model), .qk_norm = true};
  const bool has_pattern = settings.has("attention.sliding_window_pattern");
  const bool slides =
      has_pattern ? settings.flag("attention.sliding_window_pattern") : !is_lfm3(model) || layer % 4 == 0;
  config.window = read_window(settings, slides);
  const bool own_rotary =
      is_lfm3(model) && (settings.has("layer_types") ? settings.text("layer_types") == "sliding_attention" : slides);
  config.rotary = read_rotary(model, config.heads.dim, own_rotary);
  if (model.has("attn_gate.weight")) config.output_gate = Activation::sigmoid;
  return attention(model, config);
}

Branch feed_forward(Builder& model) {
  MlpConfig mlp{.norm = model.norm("ffn_norm", model.hidden())};
  if (!model.has("ffn_gate_inp.weight")) {
    mlp.width = model.rows_of("ffn_up.weight");  // a config may give it only through four other settings
    return gated_mlp(model, mlp);
  }
  mlp.width = model.count("expert_feed_forward_length");
  RouterConfig router = read_sigmoid_router(model);
  router.epsilon = 1e-6F;
  if (!model.settings().flag("use_expert_bias")) router.choice_bias = {};
  return expert_mlp(model, mlp, router);
}

void describe(Builder& model) {
  const Settings& settings = model.settings();
  if (is_lfm3(model) && !settings.is_gguf()) settings.require("rope_parameters.full_attention.rope_theta");
  const auto add = [&](const Branch& branch, const std::string& norm_after) {
    model.add(model.has(norm_after + ".weight") ? PostNorm(model, norm_after).after(branch) : residual(branch));
  };
  model.for_each_layer([&](int64_t layer) {
    add(mixer(model, layer), "post_attention_norm");
    add(feed_forward(model), "post_ffw_norm");
  });
  // The last norm is named after the embedding, in LFM2's GGUF files too.
  model.network().head_norm =
      model.norm(model.has("output_norm.weight") ? "output_norm" : "token_embd_norm", model.hidden());
  model.read_output();
}

}  // namespace

std::vector<Family> lfm2_families() {
  // clang-format off
  const Family dense{
      .gguf = "lfm2", .model_types = "lfm2", .describe = describe,
      .settings = {
          {"context_length", "max_position_embeddings", 128000},
          {"", "layer_types", {}, 0, "{conv,full_attention}"},
          {"attention.head_count_kv", "num_key_value_heads", 8, kByLayer},
          {"attention.layer_norm_rms_epsilon", "norm_eps", 1e-5}, {"rope.freq_base", "rope_theta", 1e6, kAmongRope},
          {"attention.sliding_window", ""}, {"attention.sliding_window_pattern", ""},
          {"shortconv.l_cache", "conv_L_cache", 3}, {"", "use_expert_bias", true}},
      .tensors = {
          {"output_norm", "embedding_norm"}, {"attn_norm", "operator_norm"}, {"ffn_norm", "ffn_norm"},
          {"attn_output", "self_attn.{out_proj,o_proj}"},
          {"attn_q_norm", "self_attn.q_{layernorm,norm}"}, {"attn_k_norm", "self_attn.k_{layernorm,norm}"},
          {"shortconv.in_proj", "conv.in_proj"}, {"shortconv.conv", "conv.conv"}, {"shortconv.out_proj", "conv.out_proj"},
          {"ffn_gate", "feed_forward.{w1,gate_proj}"}, {"ffn_up", "feed_forward.{w3,up_proj}"},
          {"ffn_down", "feed_forward.{w2,down_proj}"},
          {"ffn_gate_inp", "feed_forward.gate"}, {"exp_probs_b.bias", "feed_forward.expert_bias"},
          {"ffn_gate.#", "feed_forward.experts.#.w1"}, {"ffn_gate_exps", "feed_forward.switch_mlp.gate_proj"},
          {"ffn_up.#", "feed_forward.experts.#.w3"}, {"ffn_up_exps", "feed_forward.switch_mlp.up_proj"},
          {"ffn_down.#", "feed_forward.experts.#.w2"}, {"ffn_down_exps", "feed_forward.{switch_mlp,experts}.down_proj"},
          {"ffn_gate_up_exps", "feed_forward.experts.gate_up_proj"}},
      .wrapper = "lfm2_vl", .to_gguf = false};

  Family moe = dense;
  moe.gguf = "lfm2moe";
  moe.model_types = "lfm2_moe";

  Family third = dense;
  third.gguf = third.model_types = "lfm3";
  third.wrapper = "lfm3_vl";
  third.settings.insert(third.settings.end(), {
      {"", "layer_types", {}, 0, "{conv,full_attention,sliding_attention}"},
      {"attention.head_count_kv", "num_key_value_heads", 4, kByLayer}, {"attention.key_length", "head_dim", 128},
      {"attention.sliding_window", "sliding_window", 256}, {"shortconv.l_cache", "conv_L_cache", 7},
      {"", "rope_parameters.full_attention.rope_theta"}, {"rope.freq_base_swa", "rope_scaling.rope_theta", 1e6}});
  third.tensors.insert(third.tensors.end(), {
      {"attn_gate", "self_attn.{g,gate}_proj"},
      {"post_attention_norm", "post_operator_norm"}, {"post_ffw_norm", "post_ffn_norm"}});
  // clang-format on
  return {dense, moe, third};
}

}  // namespace bitmill
