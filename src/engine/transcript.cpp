#include "engine/transcript.h"

#include <algorithm>
#include <utility>

#include "base/digest.h"
#include "base/error.h"

namespace bitmill {
namespace {

RowKey key_of(std::string_view content, int32_t token, std::span<const int32_t> position) {
  Digest digest(Digest::Kind::sha256);
  digest.update(content);
  digest.update({reinterpret_cast<const char*>(position.data()), position.size_bytes()});
  digest.update(std::to_string(token));  // some layers read the token too
  return static_cast<RowKey>(std::stoull(digest.hex().substr(0, 16), nullptr, 16) >> 2U | 1ULL << 62U);
}

}  // namespace

Transcript::Transcript(std::vector<int32_t> prompt, std::string_view scope, std::vector<EmbeddingSpan> spans,
                       int64_t width)
    : tokens_(std::move(prompt)),
      keys_(tokens_.begin(), tokens_.end()),
      scope_("client " + std::string(scope)),
      spans_(std::move(spans)),
      width_(width) {
  for (int32_t index = 0; index < std::ssize(spans_); ++index) {
    const EmbeddingSpan& span = spans_[index];
    for (; std::ssize(rows_) < span.first; ++next_position_) rows_.emplace_back().position.fill(next_position_);
    const int32_t start = next_position_;
    const int64_t rows = span.rows(width);
    for (int32_t i = 0; i < rows; ++i) {
      const int64_t row = std::ssize(rows_);
      auto& position = rows_.emplace_back(Row{.span = index}).position;
      for (int64_t axis = 0; axis < kPositionAxes; ++axis) {
        position[axis] =
            start + (span.positions.empty() ? i : span.positions[(axis * rows + i) % span.positions.size()]);
        next_position_ = std::max(next_position_, position[axis] + 1);
      }
      const auto bytes = std::as_bytes(span.deferred.rows > 0 ? std::span<const float>() : embedding(row));
      keys_[row] = bytes.empty()
                       ? key_of(span.deferred.digest + std::to_string(i), tokens_[row], position)
                       : key_of({reinterpret_cast<const char*>(bytes.data()), bytes.size()}, tokens_[row], position);
    }
  }
}

std::span<const float> Transcript::embedding(int64_t row) const {
  if (row >= std::ssize(rows_) || rows_[row].span < 0) return {};
  const EmbeddingSpan& span = spans_[rows_[row].span];
  const std::vector<float>& values = span.deferred.rows > 0 ? span.deferred.values.get() : span.values;
  invariant(std::ssize(values) == span.rows(width_) * width_, "deferred values have the size that was promised");
  return std::span(values).subspan((row - span.first) * width_, width_);
}

int32_t Transcript::position(int64_t row, int64_t axis) const {
  if (row < std::ssize(rows_)) return rows_[row].position[axis];
  return static_cast<int32_t>(next_position_ + row - std::ssize(rows_));
}

std::pair<int64_t, int64_t> Transcript::span_around(int64_t row) const {
  if (row >= std::ssize(rows_) || rows_[row].span < 0) return {row, row};
  const EmbeddingSpan& span = spans_[rows_[row].span];
  return {span.first, span.first + span.rows(width_)};
}

void Transcript::push(int32_t token) {
  tokens_.push_back(token);
  keys_.push_back(token);
}

}  // namespace bitmill
