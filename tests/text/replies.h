// Checks a reply with its text split at every position.
#pragma once

#include <gtest/gtest.h>

#include <ostream>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply/parser.h"

namespace bitmill {

inline void PrintTo(const Reply& reply, std::ostream* out) {
  *out << "reasoning [" << reply.reasoning << "] content [" << reply.content << "]";
  for (const ToolCall& call : reply.calls) *out << " call " << call.name << call.arguments;
}

/// With the tools `now` and `weather`, whose properties are the strings `city` and `zip`, `note`, which may be null,
/// the integer `days`, and `tags`, a list of strings.
ReplyFormat with_tools(CallForm form);
/// With the one tool `f`, whose property `x` has this schema.
ReplyFormat with_property(CallForm form, std::string_view schema);

/// In pieces of `width` bytes.
Reply parse(const ReplyFormat& format, std::string_view text, size_t width, TextEnd end = TextEnd::ended);
void expect_reply(const ReplyFormat& format, std::string_view text, const Reply& expected,
                  TextEnd end = TextEnd::ended);

inline void expect_content(const ReplyFormat& format, const std::string& text, TextEnd end = TextEnd::ended) {
  expect_reply(format, text, {"", text}, end);
}

inline std::string xml_parameter(const std::string& name, const std::string& value) {
  return "<parameter=" + name + ">\n" + value + "\n</parameter>\n";
}

inline std::string xml_call(const std::string& name, const std::string& parameters = "") {
  return "<tool_call>\n<function=" + name + ">\n" + parameters + "</function>\n</tool_call>";
}

}  // namespace bitmill
