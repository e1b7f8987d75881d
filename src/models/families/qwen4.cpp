// Qwen3.8-Flash-Next and Qwen4: Qwen3.5's layers between several residual streams, with sparse attention, and in the
// models with experts a layer that adds embeddings of n-grams.
#include <algorithm>

#include "base/error.h"
#include "models/stream_blocks.h"

namespace bitmill {
namespace {

constexpr LayerKinds kLayerKinds{"linear_attention", "full_attention_interval", "attention.recurrent_layers"};

/// Counted from 0, or negative.
int64_t read_ngram_layer(const Builder& model) {
  const Settings& settings = model.settings();
  const std::vector<double> listed = settings.numbers("ple.layers");
  if (listed.empty()) return -1;
  if (listed.size() > 1)
    settings.refuse("ple.layers", "has several layers; only one is supported", ErrorKind::unsupported);
  const int64_t layer = settings.count_or_zero("ple.layers") - (settings.is_gguf() ? 0 : 1);
  if (layer < 0 || layer >= model.layers()) settings.refuse("ple.layers", "names a layer that the model does not have");
  return layer;
}

Branch token_mixer(Builder& model, int64_t layer, AttentionConfig config) {
  const Settings& settings = model.settings();
  if (kLayerKinds.is_local(settings, layer)) {
    // GGUF has no key for the gate, and llama.cpp takes the published model's.
    const bool sigmoid = settings.is_gguf() || settings.text("output_gate_type") == "sigmoid";
    return delta_net(model, {.input_norm = false, .gate = sigmoid ? Activation::sigmoid : Activation::silu});
  }
  config.choose_blocks = block_indexer(model, config.rotary);
  return attention(model, config);
}

Branch feed_forward(Builder& model) {
  if (!model.has("ffn_gate_inp.weight")) return gated_mlp(model, {.width = model.count("feed_forward_length")});
  return expert_mlp(
      model, {.width = model.count("expert_feed_forward_length")},
      {.renormalize = model.flag("norm_topk_prob"), .shared_width = model.count("expert_shared_feed_forward_length")});
}

void describe(Builder& model) {
  AttentionConfig config{.heads = read_heads(model), .qk_norm = true, .gated = true};
  config.input_norm = false;
  config.rotary = read_rotary(model, config.heads.dim);
  const int64_t ngram_layer = read_ngram_layer(model);
  model.add(begin_streams(model));
  model.for_each_layer([&](int64_t layer) {
    if (layer == ngram_layer) model.add(ngram_embedding(model));
    model.add(across_streams(model, "hc_attn", token_mixer(model, layer, config)));
    model.add(across_streams(model, "hc_ffn", feed_forward(model)));
  });
  model.add(end_streams(model, "output_hc"));
  model.read_output();
}

}  // namespace

std::vector<Family> qwen3_5_families();

std::vector<Family> qwen4_families() {
  const std::vector<Family> earlier = qwen3_5_families();
  const Family& base = *std::ranges::find(earlier, "qwen35moe", &Family::gguf);
  Family next{.gguf = "qwen4exp",
              .model_types = "qwen4_exp{,_text}",
              .describe = describe,
              .settings = base.settings,
              .tensors = base.tensors,
              .to_gguf = false};
  // clang-format off
  next.settings.insert(next.settings.end(), {
      {"", "layer_types", {}, 0, "{full_attention,indexed_attention,qwen_sparse_attention,linear_attention}"},
      {"", "output_gate_type", {}, 0, "{sigmoid,silu}"}, {"", "partial_rotary_factor", 1.0, kAmongRope},
      {"hyper_connection.count", "hc_count", 4}, {"hyper_connection.low_rank", "hc_lowrank", 320},
      {"attention.indexer.head_count", "indexer_n_heads"}, {"", "indexer_kv_heads", {}, 0, "1"},
      {"attention.indexer.key_length", "indexer_head_dim"}, {"attention.indexer.top_k", "indexer_budget"},
      {"attention.compress_ratios", "indexer_compress_ratio", {}, kByLayer},
      {"ple.layers", "ple_layer_ids"}, {"ple.ngram_size", "ngram_size", 3}, {"ple.heads_per_ngram", "heads_per_ngram", 8},
      {"ple.conv_kernel", "ple_conv_kernel_size", 4}, {"ple.eos_token_id", "eos_token_id"},
      {"ple.layer_multipliers", ""}, {"ple.head_vocab_sizes", ""}, {"ple.head_offsets", ""}});
  next.tensors.insert(next.tensors.end(), {
      {"hc_attn_norm", "attn_hyper_connection.hc_norm"}, {"hc_attn_inject", "attn_hyper_connection.block_inject_weight"},
      {"hc_attn_down", "attn_hyper_connection.input_mix_weight_down"},
      {"hc_attn_up", "attn_hyper_connection.input_mix_weight_up"},
      {"hc_ffn_norm", "mlp_hyper_connection.hc_norm"}, {"hc_ffn_inject", "mlp_hyper_connection.block_inject_weight"},
      {"hc_ffn_down", "mlp_hyper_connection.input_mix_weight_down"},
      {"hc_ffn_up", "mlp_hyper_connection.input_mix_weight_up"}, {"output_hc_norm", "hyper_connection_mixer.hc_norm"},
      {"output_hc_down", "hyper_connection_mixer.input_mix_weight_down"},
      {"output_hc_up", "hyper_connection_mixer.input_mix_weight_up"},
      {"indexer.qk_proj", "self_attn.indexer.index_qk_proj"}, {"indexer.q_norm", "self_attn.indexer.q_layernorm"},
      {"indexer.k_norm", "self_attn.indexer.k_layernorm"},
      {"ple_key", "ple.key_proj"}, {"ple_value", "ple.value_proj"}, {"ple_conv1d", "ple.conv1d"},
      {"ple_norm_key", "ple.norm_key"}, {"ple_norm_query", "ple.norm_query"}, {"ple_norm_conv", "ple.norm_conv"},
      {"per_layer_token_embd", "ple.ple_embedding.ngram_embedding"},
      {"per_layer_token_embd.scale", "ple.ple_embedding.ngram_embedding.weight_scale"},
      {"per_layer_token_embd.#", "ple.ple_embedding.ngram_embedding.{shard_#,shards.#}"},
      {"ple.layer_multipliers", "ple.ple_embedding.layer_multipliers"},
      {"ple.head_vocab_sizes", "ple.ple_embedding.ngram_heads_vocab_sizes"},
      {"ple.head_offsets", "ple.ple_embedding.ngram_heads_offsets"}});
  // mlx-vlm leaves the norms as they are, unlike those of Qwen3.5.
  next.rewrites = {
      {kHf, Change::less_one, "{hc_attn,hc_ffn,output_hc,attn_q,attn_k,indexer.q,indexer.k}_norm"},
      {kHf, Change::less_one, "ple_norm_{key,query,conv}"}, {kHf, Change::log_of_negated, "ssm_a"},
      {kGguf, Change::dealt_rows, "{attn_qkv,attn_gate,ssm_conv1d,ssm_alpha,ssm_beta,ssm_a,ssm_dt}"},
      {kGguf, Change::dealt_columns, "ssm_out"}};

  const auto qwen4 = [&](Names types, int64_t index_heads) {
    Family family = next;
    family.model_types = types;
    family.settings.insert(family.settings.end(), {
        {"attention.indexer.head_count", "indexer_n_heads", index_heads},
        {"attention.indexer.key_length", "indexer_head_dim", 256}, {"attention.indexer.top_k", "indexer_budget", 2048},
        {"attention.compress_ratios", "indexer_compress_ratio", 4}});
    return family;
  };
  // clang-format on
  return {next, qwen4("qwen4{,_text}", 16), qwen4("qwen4_moe{,_text}", 4)};
}

}  // namespace bitmill
