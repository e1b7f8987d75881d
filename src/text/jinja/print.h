// Values as text, spelled as Python spells them. What comes from marked text is marked.
#pragma once

#include <optional>
#include <string>

#include "text/jinja/value.h"

namespace bitmill::jinja {

/// Python's `str` and `repr`.
MarkedText to_text(const Value& value);
MarkedText to_repr(const Value& value);

struct JsonStyle {
  bool ascii = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
};
/// Python's `json.dumps`.
MarkedText to_json(const Value& value, const JsonStyle& style);

/// For HTML, unless the value is markup already.
MarkedText escape(const Value& value);

/// `format % values`, and `format.format(...)` with plain `{}`, `{0}` and `{name}` fields.
MarkedText format_percent(const MarkedText& format, const Value& values);
MarkedText format_braces(const MarkedText& format, Arguments& arguments);

}  // namespace bitmill::jinja
