#include "grammar/calls.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "grammar/json_schema.h"
#include "text/exact_json.h"
#include "text/reply/listed_call.h"
#include "text/reply/messages.h"

namespace bitmill::grammar {
namespace {

/// A tool that is not strict is held to its schema as far as that is possible and cheap, and else to any object.
std::string arguments_of(Rules& rules, const Tool& tool, Notation notation, int& failures) {
  constexpr int kMaxFailures = 4;
  if (tool.strict || (failures < kMaxFailures && rules.size() < kMaxSize / 8)) {
    try {
      Rules extended = rules;
      std::string name = arguments_rule(extended, *tool.parameters, notation);
      if (tool.strict || extended.size() < kMaxSize / 4) {
        rules = std::move(extended);
        return name;
      }
    } catch (const Error& error) {
      if (tool.strict) fail(error.kind(), "in the tool `{}`, {}", tool.name, error.what());
    }
    ++failures;
  }
  return arguments_rule(rules, OrderedJson::object(), notation);
}

Notation notation_of(CallForm form) {
  if (form == CallForm::tagged_xml) return Notation::xml_object;
  if (form == CallForm::tagged_keys) return Notation::keyed_object;
  if (form == CallForm::atem) return Notation::atem_object;
  if (form == CallForm::pythonic) return Notation::python_object;
  return form == CallForm::gemma4 ? Notation::gemma : Notation::json;
}

/// What stands between a call's markers, or else its whole message.
std::string body_of(CallForm form, const std::string& name, const std::string& arguments) {
  const std::string id = repeated("[0-9A-Za-z]", 9, 9);
  const reply::ListMarkers* list = reply::list_markers_of(form);
  const std::string separator(list != nullptr ? list->separator : "");
  const auto envelope = [&](const char* key) {
    return literal(fmt::format(R"({{"name": {}, "{}": )", json_text(name), key)) + " " + arguments;
  };
  switch (form) {
    case CallForm::tagged_xml:
      return fmt::format(R"({} {} "</function>")", literal("<function=" + name + ">\n"), arguments);
    case CallForm::deepseek: return fmt::format("{} {}", literal(name + separator), arguments);
    case CallForm::deepseek_fenced:
      return fmt::format(R"({} {} "\n```")", literal("function" + separator + name + "\n```json\n"), arguments);
    case CallForm::kimi:
      return fmt::format("{} {} {} {}", literal("functions." + name + ":"), repeated("[0-9]", 1, 6), literal(separator),
                         arguments);
    case CallForm::gemma4: return literal("call:" + name) + " " + arguments;
    case CallForm::llama3: return envelope("parameters") + R"( "}")";
    case CallForm::mistral_list: return fmt::format(R"({} (", \"id\": \"" {} "\"")? "}}")", envelope("arguments"), id);
    case CallForm::mistral_named:
      return fmt::format(R"({} ("[CALL_ID]" {})? "[ARGS]" {})", literal(name), id, arguments);
    case CallForm::tagged_keys: return fmt::format(R"({} "\n"? {})", literal(name), arguments);
    case CallForm::pythonic: return literal(name) + " " + arguments;
    case CallForm::harmony:
      return fmt::format(R"(({1} {0} | {0} {1}) (" <|constrain|>json" | " json")? "<|message|>" {2})",
                         literal(" to=functions." + name), literal("<|channel|>commentary"), arguments);
    case CallForm::atem:
      return fmt::format(
          R"({} {} "</atem:invoke>\n</atem:function_calls>")",
          literal(fmt::format(" to={0}<|message|><atem:function_calls>\n<atem:invoke name=\"{0}\">\n", name)),
          arguments);
    default: return envelope("arguments") + R"( "}")";
  }
}

/// What follows the opening marker.
std::string block_rule(Rules& rules, const ReplyFormat& format, std::string_view only_tool) {
  std::vector<std::string> bodies;
  int failures = 0;
  for (const Tool& tool : format.tools) {
    if (!only_tool.empty() && tool.name != only_tool) continue;
    const std::string arguments = arguments_of(rules, tool, notation_of(format.calls), failures);
    bodies.push_back(rules.add(body_of(format.calls, tool.name, arguments)));
  }
  if (bodies.empty()) fail(ErrorKind::invalid_argument, "the required tool `{}` is not among the tools", only_tool);
  std::string body = rules.add(any_of(bodies));
  const auto more = [&](const char* separator) {
    return format.single_call || !only_tool.empty() ? "" : fmt::format("({} {})*", literal(separator), body);
  };
  if (const reply::ListMarkers* list = reply::list_markers_of(format.calls)) {
    body = rules.add(fmt::format("{} {} {}", literal(list->call.open), body, literal(list->call.close)));
    const std::string others = more(format.calls == CallForm::deepseek_fenced ? "\n" : "");
    return rules.add(fmt::format("{} {} {}", body, others, literal(list->section.close)));
  }
  switch (format.calls) {
    case CallForm::llama3: return rules.add(body + " " + more("; "));
    case CallForm::gemma4: return rules.add(body + R"( "<tool_call|>")");
    case CallForm::mistral_list: return rules.add(fmt::format(R"(" "? "[" {} {} "]")", body, more(", ")));
    case CallForm::mistral_named:
    case CallForm::harmony: return body;  // whose call ends the turn
    case CallForm::atem: return rules.add(body + " " + more("<|eom|><|start|>assistant"));
    case CallForm::tagged_keys: return rules.add(body + R"( "</tool_call>")");
    case CallForm::nemotron_list:
    case CallForm::pythonic:
      return rules.add(
          fmt::format(R"("[" {} {} "]" {})", body, more(", "), literal(reply::call_markers(format.calls).close)));
    default: return rules.add(fmt::format(R"("\n" {} "\n</tool_call>")", body));
  }
}

std::vector<std::string> namings_of(const std::string& tool, CallForm form) {
  if (form == CallForm::gemma4) return {":" + tool + "{", ": " + tool + "{"};
  return {R"("name": )" + json_text(tool), R"("name":)" + json_text(tool)};
}

}  // namespace

std::string calls_rule(Rules& rules, const ReplyFormat& format, std::string_view only_tool) {
  const std::string open = literal(reply::call_markers(format.calls).open);
  std::string block = block_rule(rules, format, only_tool);
  if (format.has_messages()) return block;
  if (format.calls == CallForm::llama3) return rules.add(open + "? " + block);
  const bool one_block = format.single_call || !only_tool.empty() || format.calls == CallForm::mistral_list ||
                         reply::list_markers_of(format.calls) != nullptr;
  return rules.add(fmt::format(fmt::runtime(one_block ? "{0} {1}" : R"({0} {1} ("\n"? {0} {1})*)"), open, block));
}

std::string message_text_rule(Rules& rules) {
  return rules.add(text_without({"<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|eom|>"}));
}

std::string text_with_calls_rule(Rules& rules, const ReplyFormat& format) {
  std::string block = block_rule(rules, format, "");
  if (format.has_messages()) {
    const reply::MessageSyntax& syntax = reply::message_syntax(format.calls);
    const std::string text = message_text_rule(rules);
    const std::string then_calls =
        fmt::format("({} {} {})?", literal(syntax.end), literal(reply::kMessageStart), block);
    if (format.continues && format.reasoning_end.empty()) return rules.add(text + " " + then_calls);
    const char* preamble = format.calls == CallForm::harmony ? R"( | "<|channel|>commentary<|message|>")" : "";
    return rules.add(fmt::format("{} | ({}{}) {} {}", block, literal(syntax.answer), preamble, text, then_calls));
  }
  // A call without its opening marker would escape the grammar, so the way that it names a tool is kept out of the
  // text.
  std::string bare = literal("<function=");
  if (const reply::ListMarkers* list = reply::list_markers_of(format.calls)) bare += ", " + literal(list->call.open);
  int64_t positions = std::ssize(bare);  // the tools share what comes before their names
  for (const Tool& tool : format.tools) {
    for (const std::string& naming : namings_of(tool.name, format.calls)) {
      bare += ", " + literal(naming);
      positions += std::ssize(tool.name) + 1;
    }
  }
  const std::string text = rules.add(fmt::format("TagDispatch(({}, {}), loop_after_dispatch=true, excludes=({}))",
                                                 literal(reply::call_markers(format.calls).open), block, bare),
                                     kAnyCharacterSize + 25 * positions);
  return format.calls == CallForm::llama3 ? rules.add(block + " | " + text) : text;
}

}  // namespace bitmill::grammar
