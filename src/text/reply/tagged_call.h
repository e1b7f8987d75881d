// Arguments as keys and values between tags, as GLM, Laguna and Muse write them.
#pragma once

#include <string_view>

#include "io/json.h"
#include "text/reply/cursor.h"
#include "text/reply/format.h"
#include "text/reply/schema.h"

namespace bitmill::reply {

struct ArgumentTags {
  Markers key;
  Markers value;         // which has no opening tag if it follows its key at once
  std::string_view end;  // what follows the last argument

  [[nodiscard]] bool has(std::string_view tag) const {
    return tag == key.open || tag == key.close || tag == value.open || tag == value.close;
  }
};

constexpr ArgumentTags kKeyTags{{"<arg_key>", "</arg_key>"}, {"<arg_value>", "</arg_value>"}, "</tool_call>"};
constexpr ArgumentTags kAtemTags{{R"(<atem:parameter name=")", R"(">)"}, {"", "</atem:parameter>"}, "</atem:invoke>"};

/// Leaves the cursor before `tags.end`, or at the end of the turn. White space around a value is a part of it.
OrderedJson read_tagged_arguments(Cursor& cursor, const ArgumentTags& tags, const Schema& schema);

}  // namespace bitmill::reply
