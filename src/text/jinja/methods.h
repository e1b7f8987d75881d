// The methods of strings, lists and dicts.
#pragma once

#include <optional>
#include <string_view>

#include "text/jinja/value.h"

namespace bitmill::jinja {

/// The method bound to `self`. One that would change `self` is an undefined value, as in Jinja's immutable sandbox.
std::optional<Value> find_method(const Value& self, std::string_view name);

/// A dict's (key, value) tuples.
Items pairs_of(const Value& dict);

}  // namespace bitmill::jinja
