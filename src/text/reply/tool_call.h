// Reads one call to a tool, in any of the ways that models spell it.
#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "text/reply/cursor.h"
#include "text/reply/format.h"

namespace bitmill::reply {

/// How a call may start if the model leaves out its opening marker.
struct BareOpening {
  std::string_view text;
  bool only_first = false;  // only at the start of the answer, or straight after a call
};
std::vector<BareOpening> bare_openings(CallForm form);

/// What comes before a call. One with no opening marker must name a given tool, and still might be an example.
enum class Setting {
  block,  // a call whose block has not been closed
  start,  // nothing, or a call
  prose,  // so JSON is an example, unless the closing marker follows
  fence,  // an open block of code, where any form is
};

struct CallReading {
  std::vector<ToolCall> calls;  // several for a list, and none if the text is no call
  bool open = false;            // its block has been opened and not closed
};

/// Null if no tool has the name. Models that were taught namespaces write `functions.f` or `default_api:f`.
const Tool* find_tool(const ReplyFormat& format, std::string_view name);

/// Moves the cursor past the call and its markers. The result holds unless the cursor is starved.
CallReading read_call(Cursor& cursor, const ReplyFormat& format, Setting setting);

}  // namespace bitmill::reply
