// Values as models write them: JSON, the Python that templates print for earlier calls, and Gemma 4's notation.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "io/json.h"
#include "text/reply/cursor.h"

namespace bitmill::reply {

constexpr std::string_view kGemmaQuote = "<|\"|>";

struct Notation {
  bool gemma = false;        // strings may also stand in Gemma's quotes, or in none
  bool round_reals = false;  // otherwise they keep their spelling, as long integers always do (see exact_json.h)
  /// Set within a call: the marker that ends it, and with it any object that the model has left open.
  std::optional<std::string_view> closer;
};

/// Fails the cursor if there is no value.
OrderedJson read_literal(Cursor& cursor, const Notation& notation);
/// Nothing unless the whole text is one value.
std::optional<OrderedJson> parse_literal(std::string_view text, const Notation& notation = {});

/// In linear time, unlike adding members one by one. Of equal keys, the first gives the place and the last the value.
OrderedJson make_object(std::vector<std::pair<std::string, OrderedJson>> members);

}  // namespace bitmill::reply
