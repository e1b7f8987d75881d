#include "text/reply/messages.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "text/exact_json.h"
#include "text/reply/literal.h"
#include "text/reply/schema.h"
#include "text/reply/tagged_call.h"
#include "text/reply/tool_call.h"

namespace bitmill::reply {
namespace {

constexpr std::array<std::string_view, 4> kClosers{kHarmony.end, kAtem.end, "<|call|>", "<|return|>"};
constexpr std::string_view kStartToken = "<|start|>";
constexpr std::string_view kFunctions = "functions.";
constexpr int kMostHeaderWords = 8;

/// Other names, such as "python", are those of tools that gpt-oss was trained with.
std::vector<ToolCall> read_harmony_call(Cursor& cursor, std::string_view name, const ReplyFormat& format) {
  const Tool* tool = find_tool(format, name);
  cursor.insist(tool != nullptr || (name.starts_with(kFunctions) && name != kFunctions));
  OrderedJson arguments = cursor.at_end_of_turn() ? OrderedJson::object() : read_literal(cursor, {.closer = ""});
  cursor.insist(arguments.is_object() && cursor.at_end_of_turn());
  if (!cursor.ok()) return {};
  Schema(tool).conform(arguments);
  return {{tool != nullptr ? tool->name : std::string(name.substr(kFunctions.size())), json_text(arguments)}};
}

std::vector<ToolCall> read_atem_calls(Cursor& cursor, const ReplyFormat& format) {
  std::vector<ToolCall> calls;
  cursor.take(kAtemBlock.open);
  while (cursor.take(kAtemInvoke)) {
    const std::string_view name = cursor.skip_to_any("<\"");
    cursor.insist(!name.empty() && cursor.take_here(kAtemTags.key.close));
    const Tool* tool = find_tool(format, name);
    const OrderedJson arguments = read_tagged_arguments(cursor, kAtemTags, Schema(tool));
    cursor.take(kAtemTags.end);
    calls.push_back({tool != nullptr ? tool->name : std::string(name), json_text(arguments)});
  }
  cursor.take(kAtemBlock.close);
  if (!cursor.at_end_of_turn()) return {};
  return calls;
}

}  // namespace

bool is_message_marker(std::string_view text) {
  return text == kStartToken || text == kMessageBody || text == kChannel || text == kConstrain ||
         std::ranges::count(kClosers, text) > 0;
}

// The recipient may stand before the channel or after it, and a type, such as "json", may follow either.
MessageHeader read_message_header(Cursor& cursor) {
  MessageHeader header;
  if (!cursor.take(kMessageStart)) cursor.take(kStartToken);
  header.first = header.end = cursor.position();
  const auto word = [&] {
    cursor.skip(" ");
    return cursor.skip_to_any(" \n<");
  };
  for (int words = 0; words < kMostHeaderWords && cursor.ok(); ++words) {
    if (cursor.take(kMessageBody)) {
      header.end = cursor.position();
      break;
    }
    if (cursor.take(kChannel)) {
      header.is_reasoning |= word() == "analysis";
    } else if (cursor.take("to=")) {
      const std::string_view recipient = word();
      header.is_reasoning |= recipient == "self";
      if (recipient != "self" && recipient != "user" && recipient != "assistant") header.tool = recipient;
    } else if (cursor.take(kConstrain)) {
      word();
    } else if (header.end > header.first && !word().empty()) {
      continue;  // it is the body's unless the header turns out to go on
    } else {
      break;
    }
    header.end = cursor.position();
  }
  return header;
}

MessageEnd find_message_end(std::string_view text, size_t from, TextEnd end) {
  for (size_t at = text.find('<', from); at != kNowhere; at = text.find('<', at + 1)) {
    Cursor cursor(text.substr(at), end);
    const bool closes =
        std::ranges::any_of(kClosers, [&](std::string_view closer) { return cursor.take_here(closer); });
    const size_t length = cursor.position();
    const bool ends = closes ? cursor.at_end() || cursor.take_here(kStartToken) || cursor.take_here(kChannel)
                             : cursor.take_here(kMessageStart);
    if (cursor.starved()) return {at};
    if (ends) return {at, length, true};
  }
  return {text.size()};
}

std::vector<ToolCall> read_message_calls(Cursor body, std::string_view tool, const ReplyFormat& format) {
  if (format.tools.empty()) return {};
  return format.calls == CallForm::harmony ? read_harmony_call(body, tool, format) : read_atem_calls(body, format);
}

}  // namespace bitmill::reply
