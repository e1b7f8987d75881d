// The ways in which models spell a call to a tool.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace bitmill {

enum class CallForm {
  none,
  tagged,  // Qwen and Hermes: in `<tool_call>`, either {"name": "f", "arguments": {...}} or
           // <function=f><parameter=x>...
  llama3,  // {"name": "f", "parameters": {...}} at the start of the answer, or after `<|python_tag|>`
  gemma4,  // in `<|tool_call>`, call:f{x:<|"|>text<|"|>,y:1}
};

struct Tool {
  std::string name;
  /// Those whose schema says "string", and whether it also allows null. `<parameter=x>` spells 12 and "12" alike.
  std::map<std::string, bool, std::less<>> text_parameters;
};

struct ToolCall {
  std::string name;
  std::string arguments;  // a JSON object

  bool operator==(const ToolCall&) const = default;
};

constexpr std::string_view kGemmaQuote = "<|\"|>";

/// `body` is what stands between the markers. Gives nothing if it is malformed.
std::optional<ToolCall> parse_tool_call(CallForm form, std::string_view body, std::span<const Tool> tools);
/// Whether the body so far ends within an argument's text, where a closing marker is text too.
bool ends_within_text(CallForm form, std::string_view body);
/// The length of the JSON object that `text` starts with, or 0 if it has not been closed yet.
size_t json_object_length(std::string_view text);

}  // namespace bitmill
