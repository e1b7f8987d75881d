#include "grammar/token_walk.h"

#include <algorithm>
#include <functional>

namespace bitmill::grammar {

SortedTokens::SortedTokens(std::span<const std::string> pieces) {
  for (int32_t id = 0; id < std::ssize(pieces); ++id) {
    if (!pieces[id].empty()) tokens.push_back({id});
  }
  std::ranges::sort(tokens, {}, [&](const Token& token) { return std::string_view(pieces[token.id]); });
  std::string_view before;
  for (Token& token : tokens) {
    const std::string_view piece = pieces[token.id];
    token.shared = static_cast<int32_t>(std::ranges::mismatch(piece, before).in1 - piece.begin());
    token.first = static_cast<int32_t>(bytes.size());
    token.length = static_cast<int32_t>(piece.size());
    bytes += piece.substr(token.shared);
    longest = std::max(longest, piece.size());
    before = piece;
  }
  for (auto i = static_cast<int32_t>(tokens.size()); i-- > 0;) {
    int32_t& skip = tokens[i].skip = i + 1;
    while (skip < std::ssize(tokens) && tokens[skip].shared >= tokens[i].shared) skip = tokens[skip].skip;
  }
}

TokenWalk::TokenWalk(const ByteGrammar& grammar, const SortedTokens& tokens, std::span<const uint32_t> first_mask)
    : automaton_(grammar), tokens_(&tokens) {
  if (!first_mask.empty()) masks_[automaton_.start()].assign(first_mask.begin(), first_mask.end());
}

bool TokenWalk::allow(std::span<uint32_t> mask) {
  if (states_.back() == Automaton::kDead) return false;
  automaton_.begin_token();
  if (automaton_.make_room(states_, static_cast<int64_t>(masks_.size() * mask.size_bytes()))) masks_.clear();
  const auto [known, is_new] = masks_.try_emplace(states_.back(), mask.size());
  if (is_new) walk(states_.back(), known->second);
  std::ranges::transform(mask, known->second, mask.begin(), std::bit_or());
  return automaton_.may_end(states_.back());
}

void TokenWalk::walk(Automaton::State state, std::span<uint32_t> mask) {
  const std::span tokens = tokens_->tokens;
  std::vector<Automaton::State> path(tokens_->longest + 1, state);  // after each byte of the token before
  int32_t fitting = 0;                                              // of those bytes
  for (size_t i = 0; i < tokens.size();) {
    const SortedTokens::Token& token = tokens[i];
    if (token.shared > fitting) {
      i = token.skip;
      continue;
    }
    const char* byte = &tokens_->bytes[token.first];
    state = path[fitting = token.shared];
    while (fitting < token.length) {
      state = automaton_.next(state, *byte++);
      if (state == Automaton::kDead) break;
      path[++fitting] = state;
    }
    if (fitting == token.length) mask[token.id / 32] |= 1U << token.id % 32;
    ++i;
  }
}

void TokenWalk::accept(std::string_view piece) {
  Automaton::State state = piece.empty() ? Automaton::kDead : states_.back();
  for (const char byte : piece) state = automaton_.next(state, byte);
  if (std::ssize(states_) > kMostRolledBack) states_.erase(states_.begin());
  states_.push_back(state);
}

}  // namespace bitmill::grammar
