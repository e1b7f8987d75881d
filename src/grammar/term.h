// GBNF and regular expressions, read into one form.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace bitmill::grammar {

/// Of characters, each from its first to its last.
using Ranges = std::vector<std::pair<char32_t, char32_t>>;

/// The characters that are in none of them, in order. A surrogate is no character.
Ranges complement(Ranges ranges);

struct Term {
  enum Kind : uint8_t { character, sequence, choice, repetition };

  Kind kind = Term::sequence;
  std::vector<int32_t> parts;  // a repetition has one
  Ranges ranges;               // of a character: in order, apart, and not empty
  int32_t least = 0;
  int32_t most = -1;  // -1: no limit
  std::string rule;   // if it is one of GBNF's, which may refer to each other in circles
};

struct Language {
  std::vector<Term> terms;
  int32_t whole = 0;
};

/// Both take valid UTF-8, and throw `invalid_argument` for a source that is malformed, too large or too deep.
Language parse_gbnf(std::string_view source);
/// With `anywhere`, any text may surround a match, unless the expression is anchored. Errors start with `what`.
Language parse_regex(std::string_view source, std::string_view what, bool anywhere = false);

}  // namespace bitmill::grammar
