// What a chat model reads, and what it writes back. All text is UTF-8.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "bitmill/error.h"

namespace bitmill {

struct ToolCall {
  std::string name;
  std::string arguments;  // a JSON object
  std::string id{};       // which the tool's result repeats

  bool operator==(const ToolCall&) const = default;
};

struct Image {
  std::string file;   // the bytes of a JPEG, PNG or WebP file
  size_t offset = 0;  // it comes after this many bytes of its message's content

  bool operator==(const Image&) const = default;
};

struct Message {
  std::string role;  // "system", "developer", "user", "assistant" or "tool"
  std::string content;
  std::string reasoning{};  // of the assistant
  std::vector<ToolCall> tool_calls{};
  std::string tool_call_id{};   // of the call that a tool's message answers
  std::string name{};           // of the speaker or the tool
  std::string fields{};         // a JSON object of whatever else the model's template reads in a message
  std::vector<Image> images{};  // in order

  bool operator==(const Message&) const = default;
};

struct Conversation {
  std::vector<Message> messages;
  /// Each is JSON, as OpenAI has it: `{"type": "function", "function": {"name", "description", "parameters"}}`.
  std::vector<std::string> tools{};
  bool parallel_calls = true;  // if not, the first call ends the reply
  bool call_required = false;
  std::string required_tool{};  // if a call is required, of this tool; empty: of any
  /// "none", "minimal", "low", "medium", "high", "xhigh" or "max": the nearest that the model has. Empty: its default.
  std::string reasoning_effort{};
  std::string template_options{};  // a JSON object of variables for the chat template
  bool continue_last = true;       // a last message of the assistant is the start of the reply
};

/// A part of the assistant's message.
struct Reply {
  std::string reasoning;
  std::string content;
  std::vector<ToolCall> calls;

  bool operator==(const Reply&) const = default;
};

/// From the JSON of an OpenAI chat request. Its sampling settings are not a part of the conversation.
BITMILL_API Conversation conversation_from_json(std::string_view request);
/// As an item of that request's `messages`.
BITMILL_API std::string to_json(const Message& message);

}  // namespace bitmill
