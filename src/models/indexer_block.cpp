// The indexer of sparse attention, in two ops.
#include <bit>

#include "base/error.h"
#include "models/stream_blocks.h"

namespace bitmill {

BlockChooser block_indexer(Builder& model, const Rotary& rotary) {
  const Settings& settings = model.settings();
  const auto require = [&](bool holds, const char* key, const std::string& rule) {
    if (holds) return;
    settings.refuse(key, fmt::format("is {}; only {} are supported", settings.count(key), rule),
                    ErrorKind::unsupported);
  };
  const int64_t heads = model.count("attention.indexer.head_count");
  const int64_t dim = model.count("attention.indexer.key_length");
  // llama.cpp's converter writes 0 where transformers has renamed the layer's type. Every published model has 4.
  const bool is_lost = settings.is_gguf() && settings.count_or_zero("attention.compress_ratios") == 0;
  const int64_t size = is_lost ? 4 : model.count("attention.compress_ratios");
  const int64_t budget = model.count("attention.indexer.top_k");
  require(heads <= kMaxIndexHeads, "attention.indexer.head_count", fmt::format("up to {}", kMaxIndexHeads));
  require(dim % 32 == 0 && dim >= 2 * rotary.frequencies.size && dim <= kMaxIndexDim, "attention.indexer.key_length",
          fmt::format("multiples of 32, from the rotary dimensions up to {},", kMaxIndexDim));
  require(std::has_single_bit<uint64_t>(size) && size <= kPageTokens, "attention.compress_ratios",
          fmt::format("powers of two up to {}", kPageTokens));
  require(budget % size == 0 && budget <= 65536, "attention.indexer.top_k", "whole blocks, up to 65536 tokens,");
  require(settings.count("attention.key_length") <= 256, "attention.key_length", "heads of up to 256");

  const std::vector<Projection> parts{{"indexer.q_proj", heads * dim}, {"indexer.k_proj", dim}};
  model.split("indexer.qk_proj", parts, model.hidden());
  const Linear input = model.linear(parts, model.hidden());
  const RmsWeight q_norm = model.norm("indexer.q_norm", dim);
  const RmsWeight k_norm = model.norm("indexer.k_norm", dim);
  const size_t cache = model.network().caches.size();
  model.network().caches.push_back({.heads = 1, .head_dim = dim, .latent = dim});
  model.network().tokens_only = true;  // a block's key is turned by its place in the cache

  return [=](Graph& g, const Tensor& x) {
    const Tensor projected = g.activation(x.rows, input.outputs);
    ChooseBlocks op{.q = projected.col_range(0, heads * dim),
                    .k = projected.col_range(heads * dim, dim),
                    .blocks = {g.activation(x.rows, budget / size, DType::i32), size},
                    .cache = g.step().caches[cache],
                    .batch = g.step().batch,
                    .q_norm = g[q_norm],
                    .k_norm = g[k_norm],
                    .rotation = {g[rotary.frequencies], rotary.adjacent, rotary.magnitude}};
    op.batch.rotary_positions = {};
    g.add(Matmul{.x = x, .w = g[input.weight], .y = projected, .bias = g[input.bias]});
    g.add(op);
    return op.blocks;
  };
}

}  // namespace bitmill
