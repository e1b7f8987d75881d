// A sequence's rows: the prompt's tokens and embeddings, and then the answer.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "engine/request.h"

namespace bitmill {

/// What the prefix cache knows a row by: its token, or for an embedding 62 bits of a SHA-256 of its content (or its
/// span's digest) and its position, above every token.
using RowKey = int64_t;

/// Rows are counted by their place in the cache.
class Transcript {
 public:
  /// The spans have been checked.
  Transcript(std::vector<int32_t> prompt, std::string_view scope, std::vector<EmbeddingSpan> spans = {},
             int64_t width = 1);

  [[nodiscard]] int64_t size() const { return std::ssize(tokens_); }
  [[nodiscard]] std::span<const int32_t> tokens() const { return tokens_; }
  [[nodiscard]] std::span<const RowKey> keys() const { return keys_; }
  [[nodiscard]] const std::string& scope() const { return scope_; }
  /// Empty for a token. Here and below, the row may lie beyond the end.
  [[nodiscard]] std::span<const float> embedding(int64_t row) const;
  [[nodiscard]] int32_t position(int64_t row, int64_t axis = 0) const;
  /// The first and the end of the span that has this row. For a token, both are the row.
  [[nodiscard]] std::pair<int64_t, int64_t> span_around(int64_t row) const;

  [[nodiscard]] int32_t adapter() const { return adapter_; }

  void use_adapter(int32_t adapter) {
    adapter_ = adapter;
    if (adapter != 0) scope_.insert(0, "adapter " + std::to_string(adapter) + " ");
  }
  void push(int32_t token);
  /// Moves it to a scope that no other request can name.
  void isolate(RequestId id) { scope_ = "request " + std::to_string(id); }

 private:
  struct Row {
    std::array<int32_t, kPositionAxes> position{};
    int32_t span = -1;
  };

  std::vector<int32_t> tokens_;
  std::vector<RowKey> keys_;
  std::string scope_;
  int32_t adapter_ = 0;
  std::vector<EmbeddingSpan> spans_;
  int64_t width_;
  std::vector<Row> rows_;      // up to the end of the last span
  int32_t next_position_ = 0;  // after those
};

}  // namespace bitmill
