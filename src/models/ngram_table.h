// A table of embeddings that is looked up by hashes of the last few tokens. It has hundreds of millions of rows, of
// which a token reads a few, so it is never loaded: the host decodes those rows from the mapped file.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "quant/matrix.h"

namespace bitmill {

class Builder;

class NgramTable {
 public:
  /// Within the layer that has it. The checkpoint must outlive it.
  explicit NgramTable(Builder& model);

  /// The tokens in the longest n-gram.
  [[nodiscard]] int64_t order() const { return std::ssize(multipliers_); }
  /// Of a token's embedding: a row from each head, side by side.
  [[nodiscard]] int64_t width() const { return std::ssize(sizes_) * shards_[0].cols; }
  /// Embeds the last `out.size() / width()` of `tokens`, which start with the text or have `order() - 1` before those.
  void embed(std::span<const int32_t> tokens, std::span<float> out) const;

 private:
  void read_hashes(Builder& model);
  void read_shards(Builder& model);
  void embed_last(std::span<const int32_t> tokens, std::span<float> out) const;

  std::vector<int64_t> multipliers_;  // for the token itself, then for each one before it
  std::vector<int64_t> sizes_;        // of each head's range of rows: those of pairs first, then of triples
  std::vector<int64_t> offsets_;
  int64_t end_token_ = 0;  // stands for every token before it, and before the text
  std::vector<Matrix> shards_;
  std::vector<int64_t> ends_;  // of each shard, in rows
};

}  // namespace bitmill
