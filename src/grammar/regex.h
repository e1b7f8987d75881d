// Regular expressions as rules. XGrammar would skip some constructs with only a warning, so they are refused here.
#pragma once

#include <string>
#include <string_view>

#include "grammar/rules.h"

namespace bitmill::grammar {

/// For the texts that it matches whole.
std::string regex_rule(Rules& rules, std::string_view regex);

/// For a JSON Schema's `pattern`, which may match anywhere in a string unless it is anchored. The string has no
/// character that JSON would escape. Errors name `keyword`.
std::string pattern_rule(Rules& rules, std::string_view pattern, std::string_view keyword);

}  // namespace bitmill::grammar
