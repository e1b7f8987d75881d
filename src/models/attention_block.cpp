// Self-attention in three ops.
#include <cmath>

#include "base/error.h"
#include "models/blocks.h"

namespace bitmill {
namespace {

int64_t read_heads(const Settings& settings) { return settings.count({"attention.head_count", "num_attention_heads"}); }

}  // namespace

AttentionConfig read_attention_config(Builder& model, double default_rope_base) {
  const Settings& settings = model.settings();
  const Name key{"attention.key_length", "head_dim"};
  const int64_t head_dim = settings.count(key, model.hidden() / read_heads(settings));
  if (head_dim % 16 != 0 || head_dim > 512) {
    settings.refuse(key, fmt::format("is {}; only multiples of 16 up to 512 are supported", head_dim),
                    ErrorKind::unsupported);
  }
  return {.head_dim = head_dim, .rotary = read_rotary(model, head_dim, default_rope_base)};
}

int64_t read_window(const Settings& settings, bool slides) {
  const Name types{"", "layer_types"};
  if (const auto type = settings.string(types)) {
    slides = *type == "sliding_attention";
    if (!slides && *type != "full_attention") {
      settings.refuse(types, fmt::format("holds '{}', which is not supported", *type), ErrorKind::unsupported);
    }
  }
  const Name window{"", "sliding_window"};
  return slides && settings.has(window) ? settings.count(window) : 0;
}

Block attention_block(Builder& model, const AttentionConfig& config) {
  const Name kv_key{"attention.head_count_kv", "num_key_value_heads"};
  const int64_t heads = read_heads(model.settings());
  const int64_t kv_heads = model.settings().count(kv_key, heads);
  if (heads % kv_heads != 0) {
    model.settings().refuse(kv_key, fmt::format("is {}, which does not divide the {} query heads", kv_heads, heads));
  }
  const int64_t q_width = heads * config.head_dim;
  const int64_t kv_width = kv_heads * config.head_dim;

  const RmsWeight norm = model.norm({"attn_norm", "input_layernorm"}, model.hidden());
  std::vector<Builder::Projection> parts{{{"attn_qkv", "self_attn.qkv_proj"}, q_width + 2 * kv_width}};
  if (!model.has(parts[0].name + ".weight")) {
    parts = {{{"attn_q", "self_attn.q_proj"}, q_width},
             {{"attn_k", "self_attn.k_proj"}, kv_width},
             {{"attn_v", "self_attn.v_proj"}, kv_width}};
  }
  const Linear qkv = model.linear(parts, model.hidden());
  const Linear output = model.linear({{{"attn_output", "self_attn.o_proj"}, model.hidden()}}, q_width);
  RmsWeight q_norm;
  RmsWeight k_norm;
  if (config.qk_norm) {
    q_norm = model.norm({"attn_q_norm", "self_attn.q_norm"}, config.head_dim);
    k_norm = model.norm({"attn_k_norm", "self_attn.k_norm"}, config.head_dim);
  }
  const size_t cache = model.network().caches.size();
  model.network().caches.push_back({kv_heads, config.head_dim});

  const auto emit = [=](Graph& g, const Tensor& x) {
    const Tensor projected = g.activation(x.rows, qkv.outputs);
    const Tensor attended = g.activation(x.rows, q_width);
    g.add(Matmul{.x = x, .w = g[qkv.weight], .y = projected, .norm = g[norm], .bias = g[qkv.bias]});
    g.add(Attention{.q = projected.col_range(0, q_width),
                    .k = projected.col_range(q_width, kv_width),
                    .v = projected.col_range(q_width + kv_width, kv_width),
                    .y = attended,
                    .cache = g.step().caches[cache],
                    .batch = g.step().batch,
                    .scale = 1 / std::sqrt(static_cast<float>(config.head_dim)),
                    .q_norm = g[q_norm],
                    .k_norm = g[k_norm],
                    .rotation = {g[config.rotary.frequencies], config.rotary.adjacent, config.rotary.magnitude},
                    .window = config.window});
    g.add(Matmul{.x = attended, .w = g[output.weight], .y = x, .bias = g[output.bias], .accumulate = true});
  };
  return {emit, true};
}

}  // namespace bitmill
