// Self-attention in three ops, or four with a norm on V or a gate.
#include <cmath>

#include "base/error.h"
#include "models/blocks.h"

namespace bitmill {
namespace {

std::vector<Builder::Projection> qkv_parts(Builder& model, const AttentionConfig& config) {
  const int64_t q_width = config.heads.queries * config.heads.dim * (config.gated ? 2 : 1);
  const int64_t kv_width = config.heads.kv * config.heads.dim;
  std::vector<Builder::Projection> parts{{{"attn_q", "self_attn.q_proj"}, q_width},
                                         {{"attn_k", "self_attn.k_proj"}, kv_width},
                                         {{"attn_v", "self_attn.v_proj"}, kv_width}};
  if (!config.has_kv) {
    for (const Name& unused : {parts[1].name, parts[2].name, Name{"attn_k_norm", "self_attn.k_norm"}}) {
      model.skip(unused + ".weight");
    }
    parts.resize(1);
  } else if (config.v_is_k) {
    parts.resize(2);
  } else if (const Name fused{"attn_qkv", "self_attn.qkv_proj"}; model.has(fused + ".weight")) {
    parts = {{fused, q_width + 2 * kv_width}};
  }
  if (config.gated) parts[0].interleaving = {config.heads.queries, {config.heads.dim, config.heads.dim}};
  return parts;
}

/// Normalises every head of Q, K and V into a copy: V's heads alone have no single stride, and would take an op each.
Tensor normalized_heads(Graph& g, const Tensor& projected, int64_t head_dim, float eps) {
  const Tensor copy = g.activation(projected.rows, projected.cols);
  g.add(Norm{.x = in_rows_of(projected, head_dim), .y = in_rows_of(copy, head_dim), .eps = eps});
  return copy;
}

}  // namespace

Heads read_heads(Builder& model, const Heads& fallback, const Name& dim_key, const Name& kv_key) {
  const Settings& settings = model.settings();
  const Name query_key{"attention.head_count", model.dialect().heads};
  const int64_t queries =
      fallback.queries > 0 ? settings.count(query_key, fallback.queries) : settings.count(query_key);
  const int64_t kv = settings.count(kv_key, fallback.kv > 0 ? fallback.kv : queries);
  const int64_t dim = settings.count(dim_key, fallback.dim > 0 ? fallback.dim : model.hidden() / queries);
  if (dim % 16 != 0 || dim > 512) {
    settings.refuse(dim_key, fmt::format("is {}; only multiples of 16 up to 512 are supported", dim),
                    ErrorKind::unsupported);
  }
  if (queries % kv != 0) {
    settings.refuse(kv_key, fmt::format("is {}, which does not divide the {} query heads", kv, queries));
  }
  return {queries, kv, dim};
}

int64_t read_window(const Settings& settings, bool slides, std::optional<int64_t> fallback) {
  const Name types{"", "layer_types"};
  if (const auto type = settings.string(types)) {
    slides = *type == "sliding_attention";
    if (!slides && *type != "full_attention") {
      settings.refuse(types, fmt::format("holds '{}', which is not supported", *type), ErrorKind::unsupported);
    }
  }
  const Name window{"", "sliding_window"};
  return slides && (fallback || settings.has(window)) ? settings.count(window, fallback) : 0;
}

Branch attention(Builder& model, const AttentionConfig& config) {
  AttentionWeights weights{.norm = model.norm({"attn_norm", "input_layernorm"}, model.hidden())};
  weights.qkv = model.linear(qkv_parts(model, config), model.hidden());
  weights.output =
      model.linear({{{"attn_output", "self_attn.o_proj"}, model.hidden()}}, config.heads.queries * config.heads.dim);
  if (config.qk_norm) {
    weights.q_norm = model.norm({"attn_q_norm", "self_attn.q_norm"}, config.heads.dim);
    if (config.has_kv) weights.k_norm = model.norm({"attn_k_norm", "self_attn.k_norm"}, config.heads.dim);
  }
  return attention(model, config, weights);
}

Branch attention(Builder& model, const AttentionConfig& config, const AttentionWeights& weights) {
  model.network().inventory.attentions.push_back(
      {config.heads.queries, config.heads.kv, config.heads.dim, config.window, config.scale});
  std::vector<CacheShape>& caches = model.network().caches;
  const size_t cache = config.cache.value_or(caches.size());
  if (!config.cache) caches.push_back({config.heads.kv, config.heads.dim, config.window});
  const int64_t q_width = config.heads.queries * config.heads.dim;
  const int64_t kv_width = config.heads.kv * config.heads.dim;

  const auto emit = [=, w = weights](Graph& g, const Tensor& x, const Output& out) {
    const Tensor projected = g.activation(x.rows, w.qkv.outputs);
    const Tensor attended = g.activation(x.rows, q_width);
    g.add(Matmul{.x = x, .w = g[w.qkv.weight], .y = projected, .norm = g[w.norm], .bias = g[w.qkv.bias]});
    Attention op{.q = projected.col_range(0, q_width),
                 .y = attended,
                 .cache = g.step().caches[cache],
                 .batch = config.window > 0 ? g.step().window_batch : g.step().batch,
                 .scale = config.scale.value_or(1 / std::sqrt(static_cast<float>(config.heads.dim))),
                 .q_norm = g[w.q_norm],
                 .k_norm = g[w.k_norm],
                 .rotation = {g[config.rotary.frequencies], config.rotary.adjacent, config.rotary.magnitude},
                 .variant = {.causal = config.causal, .window = config.window}};
    if (config.has_kv) {
      const Tensor values = config.v_norm ? normalized_heads(g, projected, config.heads.dim, w.k_norm.eps) : projected;
      op.k = projected.col_range(config.gated ? 2 * q_width : q_width, kv_width);
      op.v = values.col_range(values.cols - kv_width, kv_width);
    }
    g.add(op);
    if (config.gated) {
      const Tensor gate = projected.col_range(q_width, q_width);
      g.add(Elementwise{.a = gate, .b = attended, .y = attended, .activation = Activation::sigmoid});
    }
    g.add(Matmul{
        .x = attended, .w = g[w.output.weight], .y = out.y, .bias = g[w.output.bias], .accumulate = out.accumulate});
  };
  return {emit, config.has_kv ? Reach::writes_cache : Reach::reads_cache};
}

}  // namespace bitmill
