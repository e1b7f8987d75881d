// The strings that a schema allows.
#pragma once

#include <optional>
#include <string>
#include <string_view>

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
  bare_value,     // within either: the same as `xml_value`, and then the `<` of the closing tag
  python_object,  // `(key=value, ...)`, with values in JSON
};

/// A string without quotes must be followed by a known byte, so every value of these notations ends with this.
constexpr std::string_view value_end(Notation notation) {
  return notation == Notation::xml_value ? "\n" : notation == Notation::bare_value ? "<" : "";
}

/// With what encloses it. Nothing if there is none.
std::optional<std::string> string_expression(Rules& rules, const Schema& schema, Notation notation);

}  // namespace bitmill::grammar
