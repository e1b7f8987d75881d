// Finds the tokens that are cut out of a text whole, before the word model sees it.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string_view>
#include <utility>
#include <vector>

#include "text/tokenizer/pair_map.h"

namespace bitmill::text {

struct AddedToken {
  int32_t id = 0;
  bool control = false;
  bool normalized = false;   // looked for in the normalized text
  bool single_word = false;  // not inside a word
  bool lstrip = false;       // swallows the spaces before it
  bool rstrip = false;       // and after it
};

/// By their names in tokenizer.json. A GGUF file lists the ids that have each under "bitmill.tokenizer.NAME".
constexpr std::pair<const char*, bool AddedToken::*> kAddedTokenRules[] = {
    {"single_word", &AddedToken::single_word}, {"lstrip", &AddedToken::lstrip}, {"rstrip", &AddedToken::rstrip}};

/// A trie that takes the leftmost match, and the longest there.
class AddedTokenFinder {
 public:
  void add(std::string_view text, const AddedToken& token);

  /// Whether the bytes [begin, end) may be read as a control token.
  using Permit = std::function<bool(size_t begin, size_t end)>;
  using TextSink = std::function<void(std::string_view text, size_t offset)>;
  /// Appends the tokens in `text` to `ids`, and hands what lies between them to `on_text`, all in order.
  void cut(std::string_view text, const Permit& permit, std::vector<int32_t>& ids, const TextSink& on_text) const;

 private:
  struct Match {
    const AddedToken* token = nullptr;
    size_t end = 0;
  };
  [[nodiscard]] Match longest_at(std::string_view text, size_t offset) const;

  std::array<bool, 256> starts_{};
  PairMap<uint32_t> children_;        // (node, byte) to node; the root is 0
  std::vector<int32_t> ends_at_{-1};  // node to its index in tokens_
  std::vector<AddedToken> tokens_;
};

}  // namespace bitmill::text
