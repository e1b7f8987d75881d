// The rules for matches are those of `tokenizers`.
#include "text/tokenizer/added_tokens.h"

#include "text/unicode.h"

namespace bitmill::text {
namespace {

bool touches_word(std::string_view text, size_t begin, size_t end) {
  return (begin > 0 && unicode::is_word(unicode::previous(text, begin))) ||
         (end < text.size() && unicode::is_word(unicode::next(text, end)));
}

}  // namespace

void AddedTokenFinder::add(std::string_view text, const AddedToken& token) {
  if (text.empty() || !unicode::is_valid(text)) return;  // it could only match within a character
  starts_[static_cast<uint8_t>(text[0])] = true;
  uint32_t node = 0;
  for (const char c : text) {
    const auto byte = static_cast<uint8_t>(c);
    uint32_t child = children_.find(node, byte, 0);
    if (child == 0) {
      child = static_cast<uint32_t>(ends_at_.size());
      ends_at_.push_back(-1);
      children_.set(node, byte, child);
    }
    node = child;
  }
  ends_at_[node] = static_cast<int32_t>(tokens_.size());
  tokens_.push_back(token);
}

AddedTokenFinder::Match AddedTokenFinder::longest_at(std::string_view text, size_t offset) const {
  Match match;
  for (uint32_t node = 0; offset < text.size();) {
    node = children_.find(node, static_cast<uint8_t>(text[offset++]), 0);
    if (node == 0) break;
    if (ends_at_[node] >= 0) match = {&tokens_[ends_at_[node]], offset};
  }
  return match;
}

void AddedTokenFinder::cut(std::string_view text, const Permit& permit, std::vector<int32_t>& ids,
                           const TextSink& on_text) const {
  size_t done = 0;
  for (size_t offset = 0; offset < text.size();) {
    const auto [token, end] = starts_[static_cast<uint8_t>(text[offset])] ? longest_at(text, offset) : Match{};
    if (token == nullptr) {
      ++offset;
      continue;
    }
    const size_t begin = std::exchange(offset, end);
    if (token->control && !permit(begin, end)) continue;
    if (token->single_word && touches_word(text, begin, end)) continue;
    std::string_view before = text.substr(done, begin - done);
    if (token->lstrip) before = before.substr(0, unicode::skip_back(before, before.size(), unicode::is_space));
    if (!before.empty()) on_text(before, done);
    ids.push_back(token->id);
    if (token->rstrip) offset = unicode::skip(text, end, unicode::is_space);
    done = offset;
  }
  if (done < text.size()) on_text(text.substr(done), done);
}

}  // namespace bitmill::text
