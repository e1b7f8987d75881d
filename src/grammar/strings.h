// The strings that a schema allows.
#pragma once

#include <optional>
#include <string>

#include "grammar/rules.h"
#include "grammar/schema.h"

namespace bitmill::grammar {

enum class Notation {
  json,
  gemma,          // keys without quotes, and strings in Gemma's own, with nothing escaped
  xml_object,     // a `<parameter=KEY>` for each property
  xml_value,      // within one: a string as it is, or anything else as JSON, and then a line break
  keyed_object,   // an `<arg_key>` and an `<arg_value>` for each property
  atem_object,    // an `<atem:parameter>` for each property
  bare_value,     // within either: the same as `xml_value`, with no line break
  python_object,  // `(key=value, ...)`, with values in JSON
};

/// With what encloses it. Nothing if there is none.
std::optional<std::string> string_expression(Rules& rules, const Schema& schema, Notation notation);

}  // namespace bitmill::grammar
