// A request's JSON as a template's value.
#pragma once

#include "io/json.h"
#include "text/jinja/value.h"

namespace bitmill::jinja {

/// Every string is marked, keys too. The long integers of `parse_exact_json` keep their digits.
Value from_json(const OrderedJson& json);

}  // namespace bitmill::jinja
