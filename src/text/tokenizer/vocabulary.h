// The tokens of a tokenizer, spelled as its file spells them, by id and by text.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace bitmill::text {

constexpr int32_t kNoToken = -1;

enum class TokenKind : uint8_t {
  unused,   // a gap in the ids, or padding
  normal,   // made from text by the word model
  added,    // cut out of the text before the word model sees it
  control,  // the same, but only where special tokens are parsed
};

class Vocabulary {
 public:
  void reserve(size_t count);
  /// In any order. Of two ids with one text, the later one is found. Throws `bad_file` for an absurd id.
  void set(int64_t id, std::string_view text, TokenKind kind);
  void set_kind(int32_t id, TokenKind kind) { entries_[id].kind = kind; }

  [[nodiscard]] int32_t size() const { return static_cast<int32_t>(entries_.size()); }
  [[nodiscard]] bool contains(int64_t id) const { return id >= 0 && id < size(); }
  [[nodiscard]] TokenKind kind(int32_t id) const { return entries_[id].kind; }
  [[nodiscard]] std::string_view text(int32_t id) const {
    return {texts_.data() + entries_[id].offset, entries_[id].length};
  }
  /// A control token, or an added one that is spelled as a marker.
  [[nodiscard]] bool is_markup(int32_t id) const;
  /// The id with this text, or kNoToken.
  [[nodiscard]] int32_t find(std::string_view text) const;
  /// The same, but never markup: plain text must not spell it.
  [[nodiscard]] int32_t find_plain(std::string_view text) const;

 private:
  struct Entry {
    uint32_t offset = 0;
    uint32_t length = 0;
    TokenKind kind = TokenKind::unused;
  };
  struct Slot {
    uint32_t hash = 0;
    int32_t id = kNoToken;
  };
  [[nodiscard]] size_t place(std::string_view text, uint32_t hash) const;

  std::string texts_;
  std::vector<Entry> entries_;
  std::vector<Slot> slots_ = std::vector<Slot>(2);  // open addressing, at most half full
  size_t insertions_ = 0;
};

}  // namespace bitmill::text
