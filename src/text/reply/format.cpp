#include "text/reply/format.h"

#include <algorithm>

#include "base/strings.h"
#include "text/markers.h"
#include "text/reply/listed_call.h"
#include "text/reply/literal.h"
#include "text/reply/messages.h"
#include "text/reply/tagged_call.h"
#include "text/unicode.h"

namespace bitmill {

using namespace reply;

namespace {

bool is_reasoning_marker(std::string_view text) {
  const auto among = [&](const Markers& markers) { return text == markers.open || text == markers.close; };
  return text == kGemmaChannel || std::ranges::any_of(kReasoning, among);
}

bool is_call_marker(CallForm form, std::string_view text) {
  const auto [open, close] = call_markers(form);
  if (text == open || text == close) return !text.empty();
  if (const ListMarkers* list = list_markers_of(form)) {
    return text == list->call.open || text == list->call.close || text == list->separator;
  }
  if (form == CallForm::gemma4) return text == kGemmaQuote;
  if (form == CallForm::tagged_keys) return kKeyTags.has(text);
  if (form == CallForm::atem) return text.starts_with("<atem:") || text.starts_with("</atem:");
  return open == call_markers(CallForm::mistral_named).open && (text == kMistralArguments || text == kMistralCallId);
}

}  // namespace

Markers reply::call_markers(CallForm form) {
  if (const ListMarkers* list = list_markers_of(form)) return list->section;
  switch (form) {
    case CallForm::tagged_json:
    case CallForm::tagged_keys:
    case CallForm::tagged_xml: return {"<tool_call>", "</tool_call>"};
    case CallForm::llama3: return {"<|python_tag|>", ""};
    case CallForm::gemma4: return {"<|tool_call>", "<tool_call|>"};
    case CallForm::mistral_list:
    case CallForm::mistral_named: return {"[TOOL_CALLS]", ""};
    case CallForm::nemotron_list: return {"<TOOLCALL>", "</TOOLCALL>"};
    case CallForm::pythonic: return {"<|tool_call_start|>", "<|tool_call_end|>"};
    default: return {};
  }
}

bool ReplyFormat::has_marker(std::string_view text) const {
  if (has_messages() && is_message_marker(text)) return true;
  return !raw && (is_reasoning_marker(text) || (!tools.empty() && is_call_marker(calls, text)));
}

std::string_view reasoning_end_after(const MarkedText& prompt) {
  const std::string_view text = prompt.str();
  for (size_t end = text.size(); end > 0; --end) {
    for (const auto& [open, close] : kReasoning) {
      // Only the bracketed part is a token. In a continued message, Gemma's "thought" is that message's text.
      const size_t begin = end - open.size();
      if (text.substr(0, end).ends_with(open) && !prompt.marked(begin, begin + text::marker_length(open))) return close;
    }
    for (const MessageSyntax& syntax : {kHarmony, kAtem}) {
      const std::string_view open = syntax.reasoning;
      if (text.substr(0, end).ends_with(open) && !prompt.marked(end - open.size(), end)) return syntax.end;
    }
    if (kSpace.find(text[end - 1]) == kNowhere && !prompt.marked(end - 1, end)) break;
  }
  return {};
}

CallForm call_form_of(std::string_view template_source) {
  const auto has = [&](std::string_view word) { return template_source.find(word) != kNowhere; };
  const auto writes = [&](CallForm form) { return has(call_markers(form).open); };
  if (has(kMessageBody) && has(kChannel)) return CallForm::harmony;
  if (has(kMessageBody) && has(kAtemBlock.open)) return CallForm::atem;
  if (writes(CallForm::kimi)) return CallForm::kimi;
  if (writes(CallForm::deepseek)) return has("```json") ? CallForm::deepseek_fenced : CallForm::deepseek;
  if (writes(CallForm::gemma4)) return CallForm::gemma4;
  if (writes(CallForm::tagged_keys) && has(kKeyTags.key.open)) return CallForm::tagged_keys;
  if (writes(CallForm::nemotron_list)) return CallForm::nemotron_list;
  if (writes(CallForm::tagged_json)) return has("<function=") ? CallForm::tagged_xml : CallForm::tagged_json;
  if (writes(CallForm::mistral_list)) return has(kMistralArguments) ? CallForm::mistral_named : CallForm::mistral_list;
  if (writes(CallForm::pythonic) || has("List of tools: ")) return CallForm::pythonic;  // some never write a call
  return has("ipython") && has("\"parameters\"") ? CallForm::llama3 : CallForm::none;
}

bool is_reply_marker(std::string_view text) {
  constexpr std::array kForms{
      CallForm::tagged_json,   CallForm::llama3,   CallForm::gemma4, CallForm::mistral_named, CallForm::tagged_keys,
      CallForm::nemotron_list, CallForm::pythonic, CallForm::atem,   CallForm::deepseek,      CallForm::kimi};
  return is_reasoning_marker(text) ||
         std::ranges::any_of(kForms, [&](CallForm form) { return is_call_marker(form, text); });
}

MarkedText mark_assistant_text(std::string_view text) {
  const std::string valid = unicode::repaired(text);
  const std::string_view start = trimmed(valid);
  MarkedText result;
  for (std::string_view rest = valid; !rest.empty();) {
    const std::string_view marker = rest.substr(0, text::marker_length(rest));
    // Within a sentence, and with nothing to close, it is only spoken of. A template would drop all before it.
    const auto closes = [&](const Markers& markers) {
      return marker == markers.close && !start.starts_with(markers.open);
    };
    const bool spoken_of = result.size() > 0 && std::string_view(" `\"'(").find(result.str().back()) != kNowhere &&
                           std::ranges::any_of(kReasoning, closes);
    const bool own = is_reply_marker(marker) && !spoken_of;
    const size_t length = own ? marker.size() : std::min(rest.find_first_of("<[", 1), rest.size());
    result.append(rest.substr(0, length), /*marked=*/!own);
    rest.remove_prefix(length);
  }
  return result;
}

}  // namespace bitmill
