// All texts share one buffer and one flat index, so loading allocates nothing for each token.
#include "text/tokenizer/vocabulary.h"

#include <bit>
#include <utility>

#include "base/error.h"
#include "text/markers.h"
#include "text/tokenizer/limits.h"

namespace bitmill::text {
namespace {

uint32_t hash_of(std::string_view text) { return static_cast<uint32_t>(std::hash<std::string_view>()(text)); }

}  // namespace

void Vocabulary::reserve(size_t count) {
  if (2 * count <= slots_.size()) return;
  for (const Slot& slot : std::exchange(slots_, std::vector<Slot>(std::bit_ceil(2 * count)))) {
    if (slot.id != kNoToken) slots_[place(text(slot.id), slot.hash)] = slot;
  }
}

void Vocabulary::set(int64_t id, std::string_view text, TokenKind kind) {
  if (id < 0 || id >= kMaxTokens) fail(ErrorKind::bad_file, "the token id {} is not in [0, {})", id, kMaxTokens);
  if (text.size() > kMaxTokenBytes) {
    fail(ErrorKind::bad_file, "the token {} has {} bytes; the limit is {}", id, text.size(), kMaxTokenBytes);
  }
  if (texts_.size() + text.size() > UINT32_MAX) fail(ErrorKind::bad_file, "the vocabulary is larger than 4 GiB");
  if (id >= size()) entries_.resize(id + 1);
  entries_[id] = {static_cast<uint32_t>(texts_.size()), static_cast<uint32_t>(text.size()), kind};
  texts_ += text;
  reserve(++insertions_);
  const uint32_t hash = hash_of(text);
  slots_[place(text, hash)] = {hash, static_cast<int32_t>(id)};
}

bool Vocabulary::is_markup(int32_t id) const {
  return kind(id) == TokenKind::control || (kind(id) == TokenKind::added && is_marker(text(id)));
}

int32_t Vocabulary::find(std::string_view text) const { return slots_[place(text, hash_of(text))].id; }

int32_t Vocabulary::find_plain(std::string_view text) const {
  const int32_t id = find(text);
  return id != kNoToken && is_markup(id) ? kNoToken : id;
}

size_t Vocabulary::place(std::string_view text, uint32_t hash) const {
  const size_t mask = slots_.size() - 1;
  for (size_t index = hash & mask;; index = (index + 1) & mask) {
    const Slot& slot = slots_[index];
    if (slot.id == kNoToken || (slot.hash == hash && this->text(slot.id) == text)) return index;
  }
}

}  // namespace bitmill::text
