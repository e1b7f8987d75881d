// A JSON Schema's `pattern`, in the forms that XGrammar masks quickly.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "grammar/rules.h"

namespace bitmill::grammar {

struct StringPattern {
  std::string_view regex;    // it may match anywhere in the string, unless it is anchored
  std::string_view keyword;  // for errors
  int64_t least = 0;         // characters
  int64_t most = -1;
};

/// The strings that fit and have no character that JSON would escape, each followed by `close`. Nothing if there is
/// none.
std::optional<std::string> pattern_expression(Rules& rules, const StringPattern& pattern, std::string_view close);

}  // namespace bitmill::grammar
