// Nemotron-H, with Nemotron Nano 2 and Nemotron 3. A layer is just one of four things: Mamba 2, attention with no
// positions, an MLP with no gate, or experts of that kind.
#include "models/blocks.h"

namespace bitmill {
namespace {

MlpConfig read_ungated(Builder& model, int64_t width) {
  return {.norm = model.norm("attn_norm", model.hidden()),
          .width = width,
          .activation = read_activation(model),
          .gated = false};
}

Branch experts(Builder& model) {
  RouterConfig router = read_sigmoid_router(model);
  router.shared_width = model.count("expert_shared_feed_forward_length");
  router.latent_width = model.settings().count_or_zero("moe_latent_size");
  return expert_mlp(model, read_ungated(model, model.count("expert_feed_forward_length")), router);
}

/// Configs and GGUF files spell the pattern of layers in four ways, while the tensors are always the same.
Branch mixer(Builder& model) {
  if (model.has("ssm_in.weight")) return mamba2(model);
  if (model.has("ffn_gate_inp.weight")) return experts(model);
  if (model.has("ffn_up.weight")) return plain_mlp(model, read_ungated(model, model.rows_of("ffn_up.weight")));
  const Heads heads = read_heads(model);
  // Nothing turns, but GGUF pairs the rows of whole heads all the same.
  model.inventory().rotary = {.head_dim = heads.dim, .frequencies = std::vector<double>(heads.dim / 2)};
  return attention(model, {.heads = heads});
}

/// Published models have [0, infinity], whose second entry JSON cannot hold, and so spell it in several ways.
void refuse_step_limit(const Settings& settings) {
  constexpr double kAsGoodAsInfinite = 1e20;
  constexpr const char* kKey = "{time_step_limit,mamba_dt_limit}";
  const std::vector<double> limit = settings.numbers(kKey, /*otherwise=*/kAsGoodAsInfinite);
  if (limit.size() == 2 && (limit[0] != 0 || limit[1] < kAsGoodAsInfinite)) {
    settings.refuse(kKey, "bounds Mamba's step, which is not supported", ErrorKind::unsupported);
  }
}

void describe(Builder& model) {
  const Settings& settings = model.settings();
  refuse_step_limit(settings);
  if (settings.is_gguf()) settings.require("attention.layer_norm_rms_epsilon");
  if (settings.length("layer_types") > model.layers()) {  // transformers would go by the list
    settings.refuse("block_count", "is less than the number of layers that the config lists");
  }
  model.for_each_layer([&](int64_t) { model.add(residual(mixer(model))); });
  read_head(model);
}

}  // namespace

std::vector<Family> nemotron_h_families() {
  // clang-format off
  const Family dense{
      .gguf = "nemotron_h", .model_types = "nemotron_h", .describe = describe,
      .settings = {
          {"layer_types", "{layers_block_type,layer_types}"},
          {"activation", "mlp_hidden_act", "relu2", kFixedInGguf, "{relu2,silu,gelu}"},
          {"", "mamba_hidden_act", {}, 0, "{silu,swish}"}, {"", "{time_step_limit,mamba_dt_limit}"},
          {"attention.key_length", "{head_dim,attention_head_dim}", 128},
          {"attention.head_count_kv", "num_key_value_heads", 8, kByLayer},
          {"attention.layer_norm_rms_epsilon", "layer_norm_epsilon", 1e-5},
          {"ssm.conv_kernel", "{mamba_d_conv,conv_kernel}", 4}, {"ssm.state_size", "ssm_state_size", 128},
          {"ssm.group_count", "{mamba_n_groups,n_groups}", 8}, {"ssm.time_step_rank", "mamba_num_heads", 128},
          {"ssm.inner_size", ""}, {"", "mamba_head_dim", 64},
          {"expert_count", "n_routed_experts"}, {"moe_latent_size", "moe_latent_size"},
          {"expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size"}},
      .tensors = {
          {"token_embd", "embeddings"}, {"output_norm", "norm_f"}, {"attn_norm", "norm"},
          {"attn_q", "mixer.q_proj"}, {"attn_k", "mixer.k_proj"}, {"attn_v", "mixer.v_proj"},
          {"attn_output", "mixer.o_proj"},
          {"ssm_in", "mixer.in_proj"}, {"ssm_conv1d", "mixer.conv1d"}, {"ssm_a", "mixer.A_log"}, {"ssm_d", "mixer.D"},
          {"ssm_dt.bias", "mixer.dt_bias"}, {"ssm_norm", "mixer.norm"}, {"ssm_out", "mixer.out_proj"},
          {"ffn_up", "mixer.up_proj"}, {"ffn_down", "mixer.down_proj"},
          {"ffn_gate_inp", "mixer.gate"}, {"exp_probs_b.bias", "mixer.gate.e_score_correction_bias"},
          {"ffn_up.#", "mixer.experts.#.up_proj"}, {"ffn_up_exps", "mixer.{switch_mlp.fc1,experts.up_proj}"},
          {"ffn_down.#", "mixer.experts.#.down_proj"}, {"ffn_down_exps", "mixer.{switch_mlp.fc2,experts.down_proj}"},
          {"ffn_up_shexp", "mixer.shared_experts.up_proj"}, {"ffn_down_shexp", "mixer.shared_experts.down_proj"},
          {"ffn_latent_down", "mixer.fc1_latent_proj"}, {"ffn_latent_up", "mixer.fc2_latent_proj"}},
      .rewrites = {{kHf, Change::log_of_negated, "ssm_a"}, {kGguf, Change::paired_rows, "attn_{q,k}"}},
      .wrapper = "{nemotron_h_omni,NemotronH_Nano_Omni_Reasoning_V3,NemotronH_Nano_VL_V2}", .to_gguf = false};
  // clang-format on

  Family moe = dense;
  moe.gguf = "nemotron_h_moe";
  moe.model_types = "";  // folders have one type for both
  return {dense, moe};
}

}  // namespace bitmill
