// The indexer of sparse attention, in two ops.
#include <bit>

#include "base/error.h"
#include "models/projection.h"
#include "models/stream_blocks.h"

namespace bitmill {

BlockChooser block_indexer(Builder& model, const Rotary& rotary) {
  const Settings& settings = model.settings();
  const int64_t heads = model.count("attention.indexer.head_count");
  const int64_t dim = model.count("attention.indexer.key_length");
  // llama.cpp's converter writes 0 where transformers has renamed the layer's type. Every published model has 4.
  const bool is_lost = settings.is_gguf() && settings.count_or_zero("attention.compress_ratios") == 0;
  const int64_t size = is_lost ? 4 : model.count("attention.compress_ratios");
  const int64_t budget = model.count("attention.indexer.top_k");
  settings.support("attention.indexer.head_count", heads <= kMaxIndexHeads, fmt::format("up to {}", kMaxIndexHeads));
  settings.support("attention.indexer.key_length",
                   dim % 32 == 0 && dim >= 2 * rotary.frequencies.size && dim <= kMaxIndexDim,
                   fmt::format("multiples of 32, from the rotary dimensions up to {},", kMaxIndexDim));
  settings.support("attention.compress_ratios", std::has_single_bit<uint64_t>(size) && size <= kPageTokens,
                   fmt::format("powers of two up to {}", kPageTokens));
  settings.support("attention.indexer.top_k", budget % size == 0 && budget <= 65536,
                   "whole blocks, up to 65536 tokens,");
  settings.support("attention.key_length", settings.count("attention.key_length") <= 256, "heads of up to 256");

  const std::vector<Projection> parts{{"indexer.q_proj", heads * dim}, {"indexer.k_proj", dim}};
  model.split("indexer.qk_proj", parts, model.hidden());
  const Linear input = model.linear(parts, model.hidden());
  const RmsWeight q_norm = model.norm("indexer.q_norm", dim);
  const RmsWeight k_norm = model.norm("indexer.k_norm", dim);
  const size_t cache = model.network().caches.size();
  model.network().caches.push_back({.heads = 1, .head_dim = dim, .latent = dim});
  model.network().tokens_only = true;  // a block's key is turned by its place in the cache

  return [=](Graph& g, const Tensor& x) {
    const Tensor projected = projected_by(g, x, input);
    ChooseBlocks op{.q = projected.col_range(0, heads * dim),
                    .k = projected.col_range(heads * dim, dim),
                    .blocks = {g.activation(x.rows, budget / size, DType::i32), size},
                    .cache = g.step().caches[cache],
                    .batch = g.step().batch,
                    .q_norm = g[q_norm],
                    .k_norm = g[k_norm],
                    .rotation = {g[rotary.frequencies], rotary.adjacent, rotary.magnitude}};
    op.batch.rotary_positions = {};
    g.add(op);
    return op.blocks;
  };
}

}  // namespace bitmill
