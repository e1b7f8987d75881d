// JSON whose numbers keep their digits. The library would round an integer past 64 bits to a double, so in these trees
// such a number is a binary node that holds its spelling.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "io/json.h"

namespace bitmill {

/// As `parse_ordered_json`, but long integers are kept.
OrderedJson parse_exact_json(std::string_view text, std::string_view source);

/// The `arguments` of an earlier call, read as leniently as a model's own. Nothing unless they are an object or empty.
std::optional<OrderedJson> parse_arguments(std::string_view text);

/// Use it in place of `dump`.
std::string json_text(const OrderedJson& value);

/// `spelling` is a valid JSON number.
OrderedJson spelled_number(std::string_view spelling);
/// Empty for any other kind of value.
std::string_view spelling_of(const OrderedJson& value);

}  // namespace bitmill
