// The markup of a chat model's reply, which its template and the request decide.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "text/marked_text.h"
#include "text/reply/tool.h"

namespace bitmill {

/// The syntax that a model has been taught for calls. Those that share their markers are read as either.
enum class CallForm {
  none,
  tagged_json,    // <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>
  tagged_xml,     // <tool_call><function=f><parameter=x>1</parameter></function></tool_call>
  llama3,         // {"name": "f", "parameters": {"x": 1}}, as the answer or after <|python_tag|>
  gemma4,         // <|tool_call>call:f{x:1,y:<|"|>text<|"|>}<tool_call|>
  mistral_list,   // [TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}]
  mistral_named,  // [TOOL_CALLS]f[ARGS]{"x": 1}
  tagged_keys,    // <tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>
  nemotron_list,  // <TOOLCALL>[{"name": "f", "arguments": {"x": 1}}]</TOOLCALL>
  pythonic,       // <|tool_call_start|>[f(x=1)]<|tool_call_end|>
  harmony,        // a message to=functions.f, with {"x": 1}
  atem,  // a message to=f, with <atem:invoke name="f"><atem:parameter name="x">1</atem:parameter></atem:invoke>
  // A section of calls; listed_call.h has the markers.
  deepseek,         // f<｜tool▁sep｜>{"x": 1}
  deepseek_fenced,  // function<｜tool▁sep｜>f, and the arguments in a block of code
  kimi,             // functions.f:0<|tool_call_argument_begin|>{"x": 1}
};

struct ReplyFormat {
  std::string_view reasoning_end;   // if the prompt has opened the reasoning, the marker that will close it
  CallForm calls = CallForm::none;  // the template's, with or without tools
  std::vector<Tool> tools;          // with none, no call is read
  bool single_call = false;         // the first call ends the reply
  std::vector<std::string> stops;   // not empty ones. They apply to the answer, not to reasoning or calls
  bool continues = false;           // the reply goes on with text that ends the prompt, so nothing is trimmed from it
  bool raw = false;                 // it is no chat's reply, and only `stops` apply

  /// Whether the reply is a series of messages, each with a header that says what it is: see messages.h.
  [[nodiscard]] bool has_messages() const { return !raw && (calls == CallForm::harmony || calls == CallForm::atem); }
  /// Whether the parser must be shown a control token with this text.
  [[nodiscard]] bool has_marker(std::string_view text) const;
};

/// For `ReplyFormat::reasoning_end`. The reasoning is open if only a message's text follows its opening marker.
std::string_view reasoning_end_after(const MarkedText& prompt);
/// The form that a chat template teaches its model.
CallForm call_form_of(std::string_view template_source);

/// Whether any family marks reasoning or calls with this text.
bool is_reply_marker(std::string_view text);
/// An assistant's earlier text, for a template: marked, but for the markers of reasoning and calls, which are its own.
MarkedText mark_assistant_text(std::string_view text);

namespace reply {

struct Markers {
  std::string_view open;
  std::string_view close;
};

constexpr Markers kGemmaThought{"<|channel>thought", "<channel|>"};
constexpr std::string_view kGemmaChannel = "<|channel>";
inline constexpr std::array kReasoning{Markers{"<think>", "</think>"}, kGemmaThought, Markers{"[THINK]", "[/THINK]"}};

constexpr std::string_view kMistralArguments = "[ARGS]";
constexpr std::string_view kMistralCallId = "[CALL_ID]";

Markers call_markers(CallForm form);

}  // namespace reply
}  // namespace bitmill
