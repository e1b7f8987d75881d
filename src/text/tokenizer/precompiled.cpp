// SentencePiece's normalizer: a table of replacements that the model's own file carries. It starts with the size of a
// trie in the double-array form of the darts-clone library, whose values are offsets into the strings after it.
#include <cstring>
#include <memory>
#include <vector>

#include "base/error.h"
#include "text/tokenizer/limits.h"
#include "text/tokenizer/steps.h"

namespace bitmill::text {
namespace {

constexpr size_t kLongestCluster = 5;  // in bytes, that `tokenizers` looks up as a whole

class CharacterMap {
 public:
  explicit CharacterMap(std::string_view table) {
    uint32_t bytes = 0;
    if (table.size() >= sizeof bytes) std::memcpy(&bytes, table.data(), sizeof bytes);
    if (bytes == 0 || bytes % sizeof(uint32_t) != 0 || bytes > table.size() - sizeof bytes) reject();
    units_.resize(bytes / sizeof(uint32_t));
    std::memcpy(units_.data(), table.data() + sizeof bytes, bytes);
    strings_ = table.substr(sizeof bytes + bytes);
    if (!unicode::is_valid(strings_)) reject();
  }

  [[nodiscard]] std::string normalize(std::string_view text) const {
    std::string result;
    for (size_t at = 0; at < text.size();) {
      const size_t end = unicode::end_of_grapheme(text, at);
      if (const auto whole = end - at <= kLongestCluster ? find(text.substr(at, end - at)) : std::nullopt) {
        result += *whole;
        at = end;
      }
      for (size_t start = at; start < end; start = at) {
        unicode::next(text, at);
        const std::string_view character = text.substr(start, at - start);
        result += find(character).value_or(character);
        check_growth(text.size(), result.size());
      }
      check_growth(text.size(), result.size());
    }
    return result;
  }

 private:
  [[noreturn]] static void reject() { fail(ErrorKind::bad_file, "the tokenizer's precompiled_charsmap is damaged"); }

  [[nodiscard]] uint32_t unit(size_t index) const {
    if (index >= units_.size()) reject();
    return units_[index];
  }

  /// For the shortest start of `key` that the trie has.
  [[nodiscard]] std::optional<std::string_view> find(std::string_view key) const {
    const auto children = [](uint32_t node) { return (node >> 10) << ((node & 0x200U) != 0 ? 8 : 0); };
    size_t index = children(unit(0));
    for (const char c : key) {
      const auto byte = static_cast<uint8_t>(c);
      const uint32_t node = unit(index ^ byte);
      if (byte == 0 || (node & 0x800000FFU) != byte) break;
      index ^= byte ^ children(node);
      if ((node & 0x100U) == 0) continue;
      const size_t offset = unit(index) & 0x7FFFFFFFU;
      if (offset >= strings_.size() || unicode::is_continuation(strings_[offset])) reject();
      return strings_.c_str() + offset;
    }
    return std::nullopt;
  }

  std::vector<uint32_t> units_;
  std::string strings_;  // each ends with a zero
};

}  // namespace

Normalizer precompiled(std::string_view table) {
  if (table.empty()) return [](std::string_view text) { return std::string(text); };
  return [map = std::make_shared<const CharacterMap>(table)](std::string_view text) { return map->normalize(text); };
}

}  // namespace bitmill::text
