// Self-attention in three ops, or four with a norm on V or a gate.
#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "models/projection.h"

namespace bitmill {
namespace {

std::vector<Projection> qkv_parts(Builder& model, const AttentionConfig& config) {
  const auto& [queries, kv, dim] = config.heads;
  std::vector<Projection> parts{{"attn_q", queries * dim}, {"attn_k", kv * dim}, {"attn_v", kv * dim}};
  if (config.gated) parts[0] = {"attn_q", 2 * queries * dim, queries, {dim, dim}};
  if (!config.has_kv) {
    for (const char* unused : {"attn_k.weight", "attn_v.weight", "attn_k_norm.weight"}) model.skip(unused);
  }
  parts.resize(!config.has_kv ? 1 : config.v_is_k ? 2 : 3);
  model.split("attn_qkv", parts, model.hidden());
  if (config.output_gate) {
    parts.push_back({"attn_gate", model.rows_of("attn_gate.weight") == queries ? queries : queries * dim});
  }
  return parts;
}

/// Normalises every head of Q, K and V into a copy: V's heads alone have no single stride, and would take an op each.
Tensor normalized_heads(Graph& g, const Tensor& projected, int64_t head_dim, float eps) {
  const Tensor copy = g.activation(projected.rows, projected.cols);
  g.add(Norm{.x = in_rows_of(projected, head_dim), .y = in_rows_of(copy, head_dim), .eps = eps});
  return copy;
}

/// The same attention once more, for a span's rows as a sequence that ends with them and is not causal.
Attention within_span(Attention op, const StepSpan& span) {
  const auto own = [&](const Tensor& by_row) {
    return by_row ? by_row.col_range(span.first_row, span.inputs.rows) : by_row;
  };
  op.q = op.q.row_range(span.first_row, span.inputs.rows);
  op.y = op.y.row_range(span.first_row, span.inputs.rows);
  op.k = op.v = {};
  op.batch = {.positions = own(op.batch.positions),
              .starts = span.starts,
              .page_table = op.batch.page_table.row_range(span.sequence, 1),
              .rotary_positions = own(op.batch.rotary_positions)};
  op.variant.causal = false;
  return op;
}

}  // namespace

int64_t read_head_dim(Builder& model, const std::string& key, std::optional<int64_t> fallback) {
  const int64_t dim =
      model.count(key, fallback.value_or(model.hidden() / model.settings().count("attention.head_count")));
  if (dim % 16 != 0 || dim > 512) {
    model.settings().refuse(key, fmt::format("is {}; only multiples of 16 up to 512 are supported", dim),
                            ErrorKind::unsupported);
  }
  model.state("attention.value" + key.substr(key.find("_length")), dim);
  return dim;
}

Heads read_heads(Builder& model, int64_t dim, std::optional<int64_t> kv_fallback) {
  const int64_t queries = model.count("attention.head_count");
  const int64_t kv = model.count("attention.head_count_kv", kv_fallback.value_or(queries));
  if (queries % kv != 0) {
    model.settings().refuse("attention.head_count_kv",
                            fmt::format("is {}, which does not divide the {} query heads", kv, queries));
  }
  return {queries, kv, dim};
}

int64_t read_window(const Settings& settings, bool slides) {
  if (settings.has("layer_types")) slides = settings.text("layer_types") == "sliding_attention";
  if (settings.is_gguf() && !settings.has("attention.sliding_window")) return 0;
  return slides ? settings.count_or_zero("attention.sliding_window") : 0;
}

bool LayerKinds::is_local(const Settings& settings, int64_t layer) const {
  if (settings.has("layer_types")) return settings.text("layer_types") == local_type;
  return settings.is_list(list) ? settings.flag(list)
                                : (layer + 1) % settings.count(settings.has(list) ? list : period) != 0;
}

void LayerKinds::state(Builder& model, const std::vector<bool>& local) const {
  const int64_t step = std::find(local.begin(), local.end(), false) - local.begin() + 1;
  std::vector<std::string> types;
  bool even = true;
  for (const bool is_local : local) {
    types.emplace_back(is_local ? local_type : "full_attention");
    even = even && is_local == (std::ssize(types) % step != 0);
  }
  model.state("layer_types", types);
  // A family whose GGUF files have no period always has the list, and so does mlx-lm.
  const bool has_period = !model.settings().family().setting(period).gguf.empty();
  has_period&& even ? model.state(period, step) : model.state(list, local);
  if (has_period && !even) model.cannot_write(kMlx, "mlx-lm needs its global layers to come at even steps");
}

AttentionWeights read_attention(Builder& model, const AttentionConfig& config) {
  AttentionWeights weights{.norm = config.input_norm ? model.norm("attn_norm", model.hidden()) : RmsWeight()};
  weights.qkv = model.linear(qkv_parts(model, config), model.hidden());
  weights.output = model.linear({{"attn_output", model.hidden()}}, config.heads.queries * config.heads.dim);
  if (config.qk_norm) weights.q_norm = model.norm("attn_q_norm", config.heads.dim);
  if (config.qk_norm && config.has_kv) weights.k_norm = model.norm("attn_k_norm", config.heads.dim);
  return weights;
}

Branch attention(Builder& model, const AttentionConfig& config) {
  return attention(model, config, read_attention(model, config));
}

Branch attention(Builder& model, const AttentionConfig& config, const AttentionWeights& weights) {
  if (config.window > 0) model.state("attention.sliding_window", config.window);
  std::vector<CacheShape>& caches = model.network().caches;
  const size_t cache = config.cache.value_or(caches.size());
  if (!config.cache) caches.push_back({config.heads.kv, config.heads.dim, config.window});
  model.network().joint_spans |= config.joint_spans;
  const int64_t q_width = config.heads.queries * config.heads.dim;
  const int64_t kv_width = config.heads.kv * config.heads.dim;

  const auto emit = [=, w = weights](Graph& g, const Tensor& x, const Destination& out) {
    const Tensor projected = projected_by(g, x, w.qkv, w.norm);
    const Tensor attended = g.activation(x.rows, q_width);
    Attention op{.q = projected.col_range(0, q_width),
                 .y = attended,
                 .cache = g.step().caches[cache],
                 .batch = config.window > 0 ? g.step().window_batch : g.step().batch,
                 .scale = config.scale.value_or(1 / std::sqrt(static_cast<float>(config.heads.dim))),
                 .q_norm = g[w.q_norm],
                 .k_norm = g[w.k_norm],
                 .rotation = {g[config.rotary.frequencies], config.rotary.adjacent, config.rotary.magnitude},
                 .variant = {.causal = config.causal, .window = config.window}};
    op.variant.two_sided = !config.causal && config.window > 0;
    if (const Tensor bias = g[config.relative_bias])
      op.variant.relative_bias = in_rows_of(bias, bias.cols / config.heads.queries);
    op.variant.sinks = g[w.sinks];
    if (config.choose_blocks) op.variant.blocks = config.choose_blocks(g, x);
    if (config.query_gain) g.add(Elementwise{.a = g.layer_inputs(), .b = op.q, .y = op.q, .a_repeat = q_width});
    if (config.has_kv) {
      const Tensor values = config.v_norm ? normalized_heads(g, projected, config.heads.dim, w.k_norm.eps) : projected;
      const int64_t first_k = config.gated ? 2 * q_width : q_width;
      op.k = projected.col_range(first_k, kv_width);
      op.v = values.col_range(config.v_is_k ? first_k : first_k + kv_width, kv_width);
    }
    if (op.batch.rotary_positions.rows > 1) op.rotary_axes = as_integers(g[config.rotary.axes]);
    g.add(op);
    for (const StepSpan& span : g.step().spans) {
      if (config.joint_spans) g.add(within_span(op, span));
    }
    if (config.gated) {
      const Tensor gate = projected.col_range(q_width, q_width);
      g.add(Elementwise{.a = gate, .b = attended, .y = attended, .activation = Activation::sigmoid});
    }
    if (config.output_gate) {
      const int64_t first = q_width + 2 * kv_width;
      const Tensor gate = projected.col_range(first, projected.cols - first);
      g.add(Elementwise{
          .a = gate, .b = attended, .y = attended, .activation = *config.output_gate, .a_repeat = q_width / gate.cols});
    }
    project_into(g, attended, w.output, out);
  };
  return {emit, config.has_kv ? Reach::writes_cache : Reach::reads_cache};
}

}  // namespace bitmill
