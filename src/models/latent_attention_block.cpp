// Latent attention in six ops.
#include "models/latent_attention_block.h"

#include "models/projection.h"

namespace bitmill {
namespace {

/// A stack with a matrix for each head, from its query to the latent; and another from the latent to its output.
struct HeadStacks {
  WeightId absorb;
  WeightId expand;
};

/// Converters split "attn_kv_b" into the two. Otherwise that is done here, where the keys' half has to be transposed,
/// and so becomes f16 if it was quantized.
HeadStacks read_head_stacks(Builder& model, const LatentConfig& c) {
  WeightRecipe absorb{.experts = c.heads};
  WeightRecipe expand{.experts = c.heads};
  const bool is_split = model.has("attn_k_b.weight");
  if (is_split) {
    absorb.parts = model.matrices("attn_k_b", {c.heads, c.latent, c.plain_dim});
    expand.parts = model.matrices("attn_v_b", {c.heads, c.value_dim, c.latent});
    model.skip("attn_kv_b.weight");  // some files keep it too, for older readers
  } else {
    const int64_t rows = c.plain_dim + c.value_dim;
    const WeightPart both = model.matrices("attn_kv_b", {c.heads * rows, c.latent})[0];
    const Format* floats = both.matrix.format->is_dense() ? both.matrix.format : find_format("F16");
    for (int64_t head = 0; head < c.heads; ++head) {
      absorb.parts.push_back({both.matrix.row_range(head * rows, c.plain_dim), floats, /*transposed=*/true});
      expand.parts.push_back(both.rows(head * rows + c.plain_dim, c.value_dim));
    }
  }
  return {model.weights(is_split ? "attn_k_b" : "attn_kv_b", std::move(absorb)),
          model.weights(is_split ? "attn_v_b" : "attn_kv_b", std::move(expand))};
}

}  // namespace

Branch latent_attention(Builder& model, const LatentConfig& c) {
  const int64_t key_dim = c.latent + c.rotary_dim;
  const int64_t query_dim = c.plain_dim + c.rotary_dim;
  const RmsWeight norm = model.norm("attn_norm", model.hidden());
  const RmsWeight key_norm{model.vector("attn_kv_a_norm.weight", c.latent), c.eps};

  // Queries come through a latent of their own, or straight from the stream.
  const int64_t query_rank = model.has("attn_q_a.weight") ? model.count("attention.q_lora_rank") : 0;
  std::vector<Projection> latents{{"attn_kv_a_mqa", key_dim}};
  if (query_rank > 0) latents.push_back({"attn_q_a", query_rank});
  const Linear down = model.linear(latents, model.hidden());
  const RmsWeight query_norm =
      query_rank > 0 ? RmsWeight{model.vector("attn_q_a_norm.weight", query_rank), c.eps} : norm;
  const Linear queries = model.linear({{query_rank > 0 ? "attn_q_b" : "attn_q", c.heads * query_dim}},
                                      query_rank > 0 ? query_rank : model.hidden());
  const HeadStacks stacks = read_head_stacks(model, c);
  const Linear output = model.linear({{"attn_output", model.hidden()}}, c.heads * c.value_dim);
  const size_t cache = model.network().caches.size();
  model.network().caches.push_back({.heads = 1, .head_dim = key_dim, .latent = c.latent});

  const auto emit = [=](Graph& g, const Tensor& x, const Destination& out) {
    const Tensor projected = projected_by(g, x, down, norm);
    const Tensor q =
        projected_by(g, query_rank > 0 ? projected.col_range(key_dim, query_rank) : x, queries, query_norm);
    const Tensor absorbed = g.activation(x.rows, c.heads * c.latent);
    const Tensor attended = g.activation(x.rows, c.heads * c.latent);
    const Tensor values = g.activation(x.rows, c.heads * c.value_dim);
    const Tensor heads = in_rows_of(q, query_dim);
    g.add(HeadMatmul{heads.col_range(0, c.plain_dim), g[stacks.absorb], in_rows_of(absorbed, c.latent)});
    g.add(Attention{.q = absorbed,
                    .k = projected.col_range(0, key_dim),
                    .y = attended,
                    .cache = g.step().caches[cache],
                    .batch = g.step().batch,
                    .scale = c.scale,
                    .k_norm = g[key_norm],
                    .rotation = {g[c.rotary.frequencies], c.rotary.adjacent, c.rotary.magnitude},
                    .q_rotary = heads.col_range(c.plain_dim, c.rotary_dim)});
    g.add(HeadMatmul{in_rows_of(attended, c.latent), g[stacks.expand], in_rows_of(values, c.value_dim)});
    project_into(g, values, output, out);
  };
  return {emit, Reach::writes_cache};
}

}  // namespace bitmill
