// Qwen3.5 and Qwen3-Next, its forerunner: Gated DeltaNet in most layers, gated attention in the rest, and either dense
// MLPs or experts with a shared one.
#include <algorithm>

#include "models/blocks.h"

namespace bitmill {
namespace {

constexpr LayerKinds kLayerKinds{"linear_attention", "full_attention_interval", "attention.recurrent_layers"};

Branch feed_forward(Builder& model, int64_t layer) {
  const bool is_next = model.settings().family().gguf == "qwen3next";
  if (is_next ? is_dense_layer(model, layer) : model.settings().family().gguf == "qwen35") {
    return gated_mlp(model, read_mlp_config(model, "post_attention_norm"));
  }
  const bool renormalize = !is_next || model.settings().flag("norm_topk_prob");
  model.state("norm_topk_prob", renormalize);
  const MlpConfig mlp = read_mlp_config(model, "post_attention_norm", "expert_feed_forward_length");
  return expert_mlp(model, mlp,
                    {.renormalize = renormalize, .shared_width = model.count("expert_shared_feed_forward_length")});
}

AttentionConfig read_attention(Builder& model) {
  AttentionConfig config{.heads = read_heads(model), .qk_norm = true, .gated = true};
  config.rotary = read_rotary(model, config.heads.dim);
  read_rotary_sections(model, config.rotary, {11, 11, 10});
  return config;
}

void describe_head(Builder& model) {
  model.add(residual(attention(model, read_attention(model))));
  model.add(residual(feed_forward(model, model.layers())));
}

void describe(Builder& model) {
  const AttentionConfig config = read_attention(model);
  std::vector<bool> recurrent;
  model.for_each_layer([&](int64_t layer) {
    recurrent.push_back(kLayerKinds.is_local(model.settings(), layer));
    model.add(residual(recurrent.back() ? delta_net(model) : attention(model, config)));
    model.add(residual(feed_forward(model, layer)));
  });
  read_head(model);
  kLayerKinds.state(model, recurrent);
}

/// The one sign of it: filters that are [channels, taps, 1] and not [channels, 1, taps].
bool converted_by_mlx(const Checkpoint& checkpoint) {
  return std::ranges::any_of(checkpoint.tensors(), [](const StoredTensor& tensor) {
    return tensor.name.ends_with("linear_attn.conv1d.weight") && tensor.matrix.cols == 1;
  });
}

}  // namespace

std::vector<Family> qwen3_5_families() {
  // clang-format off
  const Family next{
      .gguf = "qwen3next", .model_types = "qwen3_next", .describe = describe,
      .settings = {
          {"context_length", "max_position_embeddings", 32768},
          {"activation", "hidden_act", "silu", kFixedInGguf, "{silu,swish}"},
          {"", "layer_types", {}, 0, "{full_attention,linear_attention}"},
          {"attention.key_length", "head_dim", 256}, {"", "partial_rotary_factor", 0.25, kAmongRope},
          {"ssm.conv_kernel", "linear_conv_kernel_dim", 4}, {"ssm.state_size", "linear_key_head_dim", 128},
          {"ssm.group_count", "linear_num_key_heads", 16}, {"ssm.time_step_rank", "linear_num_value_heads", 32},
          {"ssm.inner_size", ""}, {"", "linear_value_head_dim", 128},
          {"full_attention_interval", "full_attention_interval", 4}, {"attention.recurrent_layers", ""},
          {"rope.dimension_sections", ""}, {"", "rope_scaling.mrope_section"}},
      .tensors = {
          {"attn_qkv", "linear_attn.in_proj_qkv"}, {"attn_gate", "linear_attn.in_proj_z"},
          {"ssm_beta", "linear_attn.in_proj_b"}, {"ssm_alpha", "linear_attn.in_proj_a"},
          {"ssm_in", "linear_attn.in_proj_qkvz"}, {"ssm_ba", "linear_attn.in_proj_ba"},
          {"ssm_conv1d", "linear_attn.conv1d"}, {"ssm_a", "linear_attn.A_log"}, {"ssm_dt.bias", "linear_attn.dt_bias"},
          {"ssm_norm", "linear_attn.norm"}, {"ssm_out", "linear_attn.out_proj"},
          {"post_attention_norm", "post_attention_layernorm"}, {"output", "/{language_model.,}lm_head"},
          {"ffn_gate_inp_shexp", "mlp.shared_expert_gate"}, {"ffn_gate_shexp", "mlp.shared_expert.gate_proj"},
          {"ffn_up_shexp", "mlp.shared_expert.up_proj"}, {"ffn_down_shexp", "mlp.shared_expert.down_proj"},
          {"nextn", "mtp.layers.0"}, {"nextn.eh_proj", "/mtp.fc"}, {"nextn.shared_head_norm", "/mtp.norm"},
          {"nextn.enorm", "/mtp.pre_fc_norm_embedding"}, {"nextn.hnorm", "/mtp.pre_fc_norm_hidden"}},
      .rewrites = {
          {kHf, Change::less_one, "{attn,attn_q,attn_k,post_attention,output}_norm"},
          {kHf, Change::less_one, "nextn.{e,h,shared_head_}norm"},
          {kHf | kMlx, Change::log_of_negated, "ssm_a"}, {kMlx, Change::trailing_axis, "ssm_conv1d"}},
      .converted_by_mlx = converted_by_mlx, .to_gguf = false, .describe_head = describe_head};

  Family dense = next;
  dense.gguf = "qwen35";
  dense.model_types = "qwen3_5{,_text}";
  dense.rewrites.push_back({kGguf, Change::dealt_rows,
                            "{attn_qkv,attn_gate,ssm_conv1d,ssm_alpha,ssm_beta,ssm_a,ssm_dt}"});
  dense.rewrites.push_back({kGguf, Change::dealt_columns, "ssm_out"});
  dense.mlx = {.model_type = "qwen3_5", .python_class = "Qwen3_5ForCausalLM", .from_gguf = false,
               .reads_rope_parameters = true, .root = "language_model.model."};
  // clang-format on
  dense.to_gguf = true;

  Family moe = dense;
  moe.gguf = "qwen35moe";
  moe.model_types = "qwen3_5_moe{,_text}";
  moe.mlx.model_type = "qwen3_5_moe";
  moe.mlx.python_class = "Qwen3_5MoeForCausalLM";
  return {next, dense, moe};
}

}  // namespace bitmill
