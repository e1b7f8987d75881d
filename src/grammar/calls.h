// Calls to tools as rules, in the spelling that each family's template shows its model.
#pragma once

#include <string>
#include <string_view>

#include "grammar/rules.h"
#include "text/reply/format.h"

namespace bitmill::grammar {

/// One call or more, and nothing else. Unless `only_tool` is empty, one call to that tool.
std::string calls_rule(Rules& rules, const ReplyFormat& format, std::string_view only_tool);

/// The text of one message, in a reply that has such.
std::string message_text_rule(Rules& rules);

/// Any text, in which whatever the parser would take for a call is a valid one.
std::string text_with_calls_rule(Rules& rules, const ReplyFormat& format);

}  // namespace bitmill::grammar
