// Operators, subscripts and attributes.
#pragma once

#include <string_view>

#include "text/jinja/value.h"

namespace bitmill::jinja {

/// `a op b`, for `+ - * / // % ** ~`.
Value arithmetic(std::string_view op, const Value& a, const Value& b);
/// `a op b`, for `== != < <= > >= in`, and "not in".
bool relation(std::string_view op, const Value& a, const Value& b);

/// `object.name` prefers a method to an entry, and `object[key]` an entry to a method.
Value get_attribute(const Value& object, const Value& name);
Value get_item(const Value& object, const Value& key);
/// A bound that is left out is none.
Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step);

}  // namespace bitmill::jinja
