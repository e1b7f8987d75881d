// The masks of a GBNF grammar or a regular expression, from a walk over the whole vocabulary.
//
// XGrammar settles a token in advance only if it ends in the rule where it began, and parses the others at every step.
// The rules that we write for schemas and calls are shaped for that. A user's are not: with words or characters in
// rules of their own, its masks take 40 ms and more.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "grammar/automaton.h"

namespace bitmill::grammar {

/// The tokens that have a text, in its order, so that neighbours share the work for their first bytes.
struct SortedTokens {
  struct Token {
    int32_t id;
    int32_t shared;  // bytes, with the token before it. `bytes` has only the rest
    int32_t first;
    int32_t length;
    int32_t skip;  // the next token that shares fewer
  };

  explicit SortedTokens(std::span<const std::string> pieces);

  std::vector<Token> tokens;
  std::string bytes;
  size_t longest = 0;
};

/// Follows one reply, in which the answer may begin at several places. Throws as `Automaton` does.
class TokenWalk {
 public:
  static constexpr int64_t kMostRolledBack = 64;

  /// `first_mask` is optional: what another walk allowed at the answer's start, which is the slowest to find.
  TokenWalk(const ByteGrammar& grammar, const SortedTokens& tokens, std::span<const uint32_t> first_mask = {});

  void begin_answer() { states_.back() = automaton_.either(states_.back(), automaton_.start()); }
  /// Sets the bits of the tokens that may come next, and returns whether the answer may end instead.
  bool allow(std::span<uint32_t> mask);
  void accept(std::string_view piece);
  void roll_back(int64_t count) { states_.resize(states_.size() - count); }

 private:
  void walk(Automaton::State state, std::span<uint32_t> mask);

  Automaton automaton_;
  const SortedTokens* tokens_;
  std::vector<Automaton::State> states_{Automaton::kDead};  // after each of the last tokens
  std::map<Automaton::State, std::vector<uint32_t>> masks_;
};

}  // namespace bitmill::grammar
