#include "engine/transcript.h"

#include <algorithm>
#include <utility>

#include "base/digest.h"

namespace bitmill {
namespace {

RowKey key_of(std::span<const float> embedding, int32_t token, int32_t position) {
  Digest digest(Digest::Kind::sha256);
  digest.update({reinterpret_cast<const char*>(embedding.data()), embedding.size_bytes()});
  digest.update(std::to_string(token) + " " + std::to_string(position));  // some layers read the token too
  return static_cast<RowKey>(std::stoull(digest.hex().substr(0, 16), nullptr, 16) >> 2U | 1ULL << 62U);
}

}  // namespace

Transcript::Transcript(std::vector<int32_t> prompt, std::string_view scope, std::vector<EmbeddingSpan> spans,
                       int64_t hidden)
    : tokens_(std::move(prompt)),
      keys_(tokens_.begin(), tokens_.end()),
      scope_("client " + std::string(scope)),
      spans_(std::move(spans)),
      hidden_(hidden) {
  for (int32_t index = 0; index < std::ssize(spans_); ++index) {
    const EmbeddingSpan& span = spans_[index];
    while (std::ssize(rows_) < span.first) rows_.push_back({next_position_++});
    const int32_t start = next_position_;
    for (int32_t i = 0; i < std::ssize(span.values) / hidden; ++i) {
      const int32_t position = start + (span.positions.empty() ? i : span.positions[i]);
      const int64_t row = std::ssize(rows_);
      rows_.push_back({position, index});
      keys_[row] = key_of(embedding(row), tokens_[row], position);
      next_position_ = std::max(next_position_, position + 1);
    }
  }
}

std::span<const float> Transcript::embedding(int64_t row) const {
  if (row >= std::ssize(rows_) || rows_[row].span < 0) return {};
  const EmbeddingSpan& span = spans_[rows_[row].span];
  return std::span(span.values).subspan((row - span.first) * hidden_, hidden_);
}

int32_t Transcript::position(int64_t row) const {
  return row < std::ssize(rows_) ? rows_[row].position : static_cast<int32_t>(next_position_ + row - std::ssize(rows_));
}

void Transcript::push(int32_t token) {
  tokens_.push_back(token);
  keys_.push_back(token);
}

}  // namespace bitmill
