// Llama's table, from which every family starts, and look-ups in a table.
#include "models/family.h"

#include <algorithm>
#include <functional>
#include <iterator>

#include "base/error.h"

namespace bitmill {
namespace {

// clang-format off
/// In the order in which GGUF files are written.
std::vector<Setting> common_settings() {
  return {
      {"block_count", "num_hidden_layers"}, {"nextn_predict_layers", ""},
      {"context_length", "max_position_embeddings", 4096},
      {"embedding_length", "hidden_size"}, {"vocab_size", "vocab_size"}, {"", "tie_word_embeddings"},
      {"", "layer_types", {}, 0, "{full_attention,sliding_attention}"},
      {"activation", "hidden_act", "silu", kFixedInGguf, kActivations},
      {"feed_forward_length", "intermediate_size", {}, kByLayer},
      {"expert_count", "{num_experts,num_local_experts}"}, {"expert_used_count", "num_experts_per_tok"},
      {"expert_feed_forward_length", "moe_intermediate_size"},
      {"expert_shared_feed_forward_length", "shared_expert_intermediate_size"},
      {"", "norm_topk_prob", true, kFixedInGguf}, {"", "decoder_sparse_step", 1}, {"", "mlp_only_layers"},
      {"expert_gating_func", "scoring_func"}, {"expert_weights_scale", "routed_scaling_factor", 1.0},
      {"expert_weights_norm", "norm_topk_prob", true},
      {"expert_group_count", "n_group"}, {"expert_group_used_count", "topk_group"},
      {"attention.head_count", "num_attention_heads", {}, kByLayer},
      {"attention.head_count_kv", "num_key_value_heads", {}, kByLayer},
      {"attention.key_length", "head_dim"}, {"attention.value_length", ""},
      {"attention.layer_norm_epsilon", ""}, {"attention.layer_norm_rms_epsilon", "rms_norm_eps", 1e-6},
      {"attention.causal", "is_causal", {}, 0, "{true,1}"},
      {"rope.freq_base_swa", "{rope_scaling.rope_theta,rope_local_base_freq}", 1e4}, {"rope.dimension_count_swa", ""},
      {"rope.freq_base", "rope_theta", 1e4, kAmongRope}, {"rope.dimension_count", ""},
      {"", "partial_rotary_factor", 1.0, kAmongRope}, {"", "rope_traditional", false, kFixedInGguf},
      {"rope.scaling.type", "rope_scaling.{rope_type,type}", {}, 0, "{default,none,linear,llama3,proportional,yarn}"},
      {"rope.scaling.factor", "rope_scaling.factor"}, {"rope.scale_linear", "", 1.0},
      {"rope.scaling.original_context_length", "rope_scaling.original_max_position_embeddings"},
      {"rope.scaling.attn_factor", ""}, {"rope.scaling.yarn_attn_factor", "rope_scaling.attention_factor"},
      {"rope.scaling.yarn_beta_fast", "rope_scaling.beta_fast", 32.0, kFixedInGguf},
      {"rope.scaling.yarn_beta_slow", "rope_scaling.beta_slow", 1.0, kFixedInGguf},
      {"rope.scaling.yarn_truncate", "rope_scaling.truncate", true, kFixedInGguf},
      {"", "rope_scaling.mscale"}, {"rope.scaling.yarn_log_multiplier", "rope_scaling.mscale_all_dim"},
      {"", "rope_scaling.low_freq_factor", 1.0}, {"", "rope_scaling.high_freq_factor", 4.0},
      {"final_logit_softcapping", "final_logit_softcapping"},
      {"attention.sliding_window", "sliding_window", {}, kFixedInGguf},
  };
}

std::vector<TensorName> common_tensors() {
  return {
      {"token_embd", "embed_tokens"}, {"output_norm", "norm"}, {"output", "/{,language_model.}lm_head"},
      {"blk", "layers"}, {"attn_norm", "input_layernorm"}, {"ffn_norm", "post_attention_layernorm"},
      {"attn_q", "self_attn.q_proj"}, {"attn_k", "self_attn.k_proj"}, {"attn_v", "self_attn.v_proj"},
      {"attn_qkv", "self_attn.qkv_proj"}, {"attn_output", "self_attn.o_proj"},
      {"attn_q_norm", "self_attn.q_norm"}, {"attn_k_norm", "self_attn.k_norm"},
      {"ffn_gate", "mlp.gate_proj"}, {"ffn_up", "mlp.up_proj"}, {"ffn_down", "mlp.down_proj"},
      {"ffn_gate_inp", "mlp.gate"}, {"ffn_gate_up_exps", "mlp.{switch_mlp,experts}.gate_up_proj"},
      {"ffn_gate.#", "mlp.experts.#.gate_proj"}, {"ffn_gate_exps", "mlp.switch_mlp.gate_proj"},
      {"ffn_up.#", "mlp.experts.#.up_proj"}, {"ffn_up_exps", "mlp.switch_mlp.up_proj"},
      {"ffn_down.#", "mlp.experts.#.down_proj"}, {"ffn_down_exps", "mlp.{switch_mlp,experts}.down_proj"},
      {"exp_probs_b.bias", "mlp.gate.e_score_correction_bias"}, {"ffn_gate_shexp", "mlp.shared_experts.gate_proj"},
      {"ffn_up_shexp", "mlp.shared_experts.up_proj"}, {"ffn_down_shexp", "mlp.shared_experts.down_proj"},
  };
}
// clang-format on

template <class Row, class Key>
std::vector<Row> merged(std::vector<Row> rows, const std::vector<Row>& own, Key key) {
  for (const Row& row : own) {
    const auto same = std::ranges::find(rows, std::invoke(key, row), key);
    (same != rows.end() ? *same : rows.emplace_back()) = row;
  }
  return rows;
}

std::string_view without_suffix(std::string_view name) {
  return name.ends_with(".weight") || name.ends_with(".bias") ? name.substr(0, name.rfind('.')) : name;
}

}  // namespace

std::vector<std::string> expand(Names names) {
  const size_t open = names.find('{');
  if (open == Names::npos) return names.empty() ? std::vector<std::string>() : std::vector{std::string(names)};
  const size_t close = names.find('}');
  std::vector<std::string> all;
  for (size_t first = open + 1, end = 0; first <= close; first = end + 1) {
    end = std::min(names.find(',', first), close);
    const auto chosen =
        fmt::format("{}{}{}", names.substr(0, open), names.substr(first, end - first), names.substr(close + 1));
    std::ranges::move(expand(chosen), std::back_inserter(all));
  }
  return all;
}

bool is_among(std::string_view name, Names names) { return std::ranges::count(expand(names), name) > 0; }

Family Family::completed() const {
  Family whole = *this;
  whole.settings = merged(common_settings(), settings, &Setting::name);
  whole.tensors = merged(common_tensors(), tensors, &TensorName::gguf);
  return whole;
}

const Setting& Family::setting(std::string_view name) const {
  const auto row = std::ranges::find(settings, name, &Setting::name);
  invariant(row != settings.end(), "a family's table has every setting that its blocks ask for");
  return *row;
}

std::string Family::gguf_key(const Setting& row) const {
  return row.gguf.starts_with('/') ? std::string(row.gguf.substr(1)) : fmt::format("{}.{}", gguf, row.gguf);
}

std::vector<std::string> Family::hf_names(std::string_view name) const {
  auto row = std::ranges::find(tensors, name, &TensorName::gguf);
  if (row != tensors.end()) return expand(row->hf);
  row = std::ranges::find(tensors, without_suffix(name), &TensorName::gguf);
  if (row == tensors.end() || row->hf.empty()) return {};
  // Checkpoints from TensorFlow say gamma and beta, and a stack of experts may be a bare parameter.
  return expand(std::string(row->hf) + (name.ends_with(".weight") ? "{.weight,.gamma,}" : "{.bias,.beta}"));
}

bool Family::rewrites_in(Flavor file, Change change, std::string_view tensor) const {
  return std::ranges::any_of(rewrites, [&](const Rewrite& rewrite) {
    return (rewrite.files & file) != 0 && rewrite.change == change && is_among(without_suffix(tensor), rewrite.tensors);
  });
}

}  // namespace bitmill
