#include "text/replies.h"

#include <nlohmann/json.hpp>

#include "text/exact_json.h"

namespace bitmill {
namespace {

Tool tool_of(const char* name, const std::string& schema) { return make_tool(name, parse_exact_json(schema, name)); }

}  // namespace

ReplyFormat with_tools(CallForm form) {
  const Tool weather = tool_of("weather", R"({"properties": {"city": {"type": "string"}, "zip": {"type": "string"},
      "note": {"type": ["string", "null"]}, "days": {"type": "integer"},
      "tags": {"type": "array", "items": {"type": "string"}}}})");
  return {.calls = form, .tools = {weather, tool_of("now", "null")}};
}

ReplyFormat with_property(CallForm form, std::string_view schema) {
  const std::string parameters = R"({"$ref": "#/$defs/Top", "$defs": {"Version": {"type": "string"},
      "Alias": {"allOf": [{"$ref": "#/$defs/Version"}]},
      "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "string"}]},
      "Top": {"properties": {"x": )";
  return {.calls = form, .tools = {tool_of("f", parameters + std::string(schema) + "}}}}")}};
}

Reply parse(const ReplyFormat& format, std::string_view text, size_t width, TextEnd end) {
  ReplyParser parser(format);
  Reply reply;
  for (size_t at = 0; at < text.size(); at += width) parser.push(text.substr(at, width), reply);
  parser.finish(reply, end);
  return reply;
}

void expect_reply(const ReplyFormat& format, std::string_view text, const Reply& expected, TextEnd end) {
  for (size_t width = text.size() + 1; width > 0; --width) {
    ASSERT_EQ(parse(format, text, width, end), expected) << text << "\nin pieces of " << width;
  }
}

}  // namespace bitmill
