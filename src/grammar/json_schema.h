// A JSON Schema as rules, such that whatever they match is valid. XGrammar's own converter is not used: it passes over
// keywords that it cannot enforce, and writes only some of the notations that calls need.
#pragma once

#include <string>

#include "grammar/rules.h"
#include "grammar/strings.h"
#include "io/json.h"

namespace bitmill::grammar {

/// Throws `invalid_argument`, naming the keyword, for a schema that cannot be enforced.
std::string schema_rule(Rules& rules, const OrderedJson& schema);
/// The same for a tool's parameters, which are an object. Null stands for none.
std::string arguments_rule(Rules& rules, const OrderedJson& schema, Notation notation);

}  // namespace bitmill::grammar
