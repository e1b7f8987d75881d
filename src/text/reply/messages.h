// Replies that are a series of messages: gpt-oss's Harmony, and Muse's ATEM. The prompt ends with `<|start|>assistant`.
//
//   <|channel|>analysis<|message|>REASONING<|end|><|start|>assistant<|channel|>final<|message|>ANSWER
//    to=self<|message|>REASONING<|eom|><|start|>assistant to=user<|message|>ANSWER
//
// A message to anybody else is a call.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply/cursor.h"
#include "text/reply/format.h"

namespace bitmill::reply {

constexpr std::string_view kMessageStart = "<|start|>assistant";
constexpr std::string_view kMessageBody = "<|message|>";
constexpr std::string_view kChannel = "<|channel|>";
constexpr std::string_view kConstrain = "<|constrain|>";
constexpr Markers kAtemBlock{"<atem:function_calls>", "</atem:function_calls>"};
constexpr std::string_view kAtemInvoke = R"(<atem:invoke name=")";

/// The headers of two kinds of message, and what ends one that another follows.
struct MessageSyntax {
  std::string_view reasoning;
  std::string_view answer;
  std::string_view end;
};
constexpr MessageSyntax kHarmony{"<|channel|>analysis<|message|>", "<|channel|>final<|message|>", "<|end|>"};
constexpr MessageSyntax kAtem{" to=self<|message|>", " to=user<|message|>", "<|eom|>"};

inline const MessageSyntax& message_syntax(CallForm form) { return form == CallForm::harmony ? kHarmony : kAtem; }

/// Unlike the markers of reasoning and calls, these would let an earlier answer speak in another role.
bool is_message_marker(std::string_view text);

struct MessageHeader {
  size_t first = 0;  // after `kMessageStart`
  size_t end = 0;    // where the body starts. Text with no header is all body
  bool is_reasoning = false;
  std::string tool;  // if it is a call
};
/// The result holds unless the cursor is starved.
MessageHeader read_message_header(Cursor& cursor);

struct MessageEnd {
  size_t offset = 0;  // the text before it is of the body
  size_t length = 0;  // of the closing marker
  bool found = false;
};
/// A closing marker counts only before another message or the end of the text, so that a body may speak of one.
MessageEnd find_message_end(std::string_view text, size_t from, TextEnd end);

/// None if the body is not a call.
std::vector<ToolCall> read_message_calls(Cursor body, std::string_view tool, const ReplyFormat& format);

}  // namespace bitmill::reply
