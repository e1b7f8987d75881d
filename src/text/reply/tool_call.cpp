#include "text/reply/tool_call.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "text/exact_json.h"
#include "text/reply/listed_call.h"
#include "text/reply/literal.h"
#include "text/reply/schema.h"
#include "text/reply/tagged_call.h"
#include "text/reply/xml_call.h"

namespace bitmill::reply {
namespace {

constexpr std::string_view kEndsName = " \t\r\n{}[]()<>\"'";

class CallReader {
 public:
  CallReader(Cursor& cursor, const ReplyFormat& format)
      : cursor_(cursor),
        format_(format),
        markers_(call_markers(format.calls)),
        notation_{.gemma = format.calls == CallForm::gemma4, .closer = markers_.close} {}

  CallReading read(Setting setting) && {
    if (const ListMarkers* list = list_markers_of(format_.calls)) return read_listed(*list);
    if (std::ranges::any_of(format_.tools, &Tool::strict)) cursor_.insist(starts_as_the_grammar_does());
    bool opened = setting == Setting::block;
    while (cursor_.take(markers_.open)) opened = true;
    const bool fenced = opened && (cursor_.take("```json") || cursor_.take("```xml") || cursor_.take("```"));
    // Llama's tag also starts the code for its built-in interpreter.
    any_name_ = opened && format_.calls != CallForm::llama3;
    const bool is_json = cursor_.sees("{") || cursor_.sees("[");
    if (format_.calls == CallForm::pythonic && !cursor_.sees("{") && !cursor_.sees("[{")) {
      read_python();
    } else if (is_json) {
      read_json();
    } else if (cursor_.take(kFunctionOpen)) {
      read_xml();
    } else if (format_.calls == CallForm::tagged_keys) {
      read_keyed();
    } else {
      read_named();
    }
    if (fenced) cursor_.take("```");
    const bool closed = read_ending();
    const bool is_example = setting == Setting::fence || (setting == Setting::prose && is_json);
    cursor_.insist(opened || closed || !is_example);
    if (!cursor_.ok()) return {};
    return {std::move(calls_), opened && !closed};
  }

 private:
  /// Any other spelling has passed the grammar as free text, so its arguments have met no schema.
  bool starts_as_the_grammar_does() {
    const auto is_named = [&](const Tool& tool) { return cursor_.sees(R"({"name": )" + json_text(tool.name)); };
    return cursor_.sees(markers_.open) ||
           (format_.calls == CallForm::llama3 && std::ranges::any_of(format_.tools, is_named));
  }

  const Tool* find_tool(std::string_view name) {
    const Tool* tool = reply::find_tool(format_, name);
    cursor_.insist(tool != nullptr || (any_name_ && !name.empty()));
    return tool;
  }

  void add(const Tool* tool, std::string_view name, const OrderedJson& arguments) {
    cursor_.insist(arguments.is_object());
    if (cursor_.ok()) calls_.push_back({tool != nullptr ? tool->name : std::string(name), json_text(arguments)});
  }

  void add_conformed(const Tool* tool, std::string_view name, OrderedJson arguments) {
    if (!cursor_.ok()) return;
    if (arguments.is_string()) {  // encoded twice, as the OpenAI API has it
      const std::string text(trimmed(arguments.get_ref<const std::string&>()));
      arguments = parse_literal(text.empty() ? "{}" : text).value_or(false);
    }
    if (arguments.is_null()) arguments = OrderedJson::object();
    Schema(tool).conform(arguments);
    add(tool, name, arguments);
  }

  /// One call of a section, with the section's markers if they stand beside it.
  CallReading read_listed(const ListMarkers& list) {
    cursor_.take(list.section.open);
    any_name_ = cursor_.take(list.call.open);
    cursor_.insist(any_name_);
    const std::string name = read_listed_name(cursor_, list);
    const Tool* tool = find_tool(name);
    add_conformed(tool, name, read_literal(cursor_, {.closer = list.call.close}));
    cursor_.take("```");
    cursor_.insist(cursor_.take(list.call.close) || cursor_.at_end_of_turn());
    cursor_.take(list.section.close);
    return cursor_.ok() ? CallReading{std::move(calls_)} : CallReading();
  }

  void read_json() {
    // Some templates show the call in doubled braces.
    if (cursor_.sees("{{")) cursor_.take("{");
    OrderedJson value = read_literal(cursor_, notation_);
    if (!value.is_array()) return read_envelope(value);
    cursor_.insist(!value.empty());
    for (OrderedJson& item : value) read_envelope(item);
  }

  void read_envelope(OrderedJson& call) {
    if (call.contains("function") && call["function"].is_object()) return read_envelope(call["function"]);
    const char* name_key = call.contains("name") ? "name" : "function";
    cursor_.insist(call.contains(name_key) && call[name_key].is_string());
    if (!cursor_.ok()) return;
    const std::string name(trimmed(call[name_key].get_ref<const std::string&>()));
    const Tool* tool = find_tool(name);
    const Schema schema(tool);

    std::optional<OrderedJson> arguments;
    std::vector<std::pair<std::string, OrderedJson>> beside;  // arguments that stand next to the name
    bool has_others = false;
    for (auto& [key, value] : call.get_ref<OrderedJson::object_t&>()) {
      const bool declared = schema.has_property(key);
      if (key == name_key || (key == "type" && value == "function")) continue;
      if (!arguments && (key == "arguments" || key == "parameters" || (key == "args" && !declared))) {
        arguments = std::move(value);
      } else if (declared) {
        beside.emplace_back(key, std::move(value));
      } else {
        has_others |= key != "id" && key != "type";
      }
    }
    if (!arguments) {
      cursor_.insist(!has_others);  // they would be lost
      arguments = make_object(std::move(beside));
    } else if (arguments->is_object()) {  // its brace was closed too early
      for (auto& [key, value] : beside) {
        if (key != "id") arguments->emplace(key, std::move(value));
      }
    }
    add_conformed(tool, name, *std::move(arguments));
  }

  void read_xml() {
    const std::string name = read_tag_name(cursor_);
    const Tool* tool = find_tool(name);
    if (cursor_.sees("{")) {  // as Llama 3.1 is taught by some prompts
      add_conformed(tool, name, read_literal(cursor_, {.closer = kFunctionClose}));
    } else {
      add(tool, name, read_xml_arguments(cursor_, Schema(tool)));
    }
    cursor_.insist(cursor_.take(kFunctionClose) || (!markers_.close.empty() && cursor_.sees(markers_.close)) ||
                   cursor_.sees(markers_.open) || cursor_.sees(kFunctionOpen) ||
                   (any_name_ && cursor_.at_end_of_turn()));
  }

  void read_keyed() {
    cursor_.skip(kSpace);
    const std::string_view name = cursor_.skip_to_any(kEndsName);
    const Tool* tool = find_tool(name);
    add(tool, name, read_tagged_arguments(cursor_, kKeyTags, Schema(tool)));
  }

  /// A list of calls with keyword arguments. `read_ending` takes its closing bracket.
  void read_python() {
    cursor_.take("[");
    do {
      cursor_.skip(kSpace);
      const std::string_view name = cursor_.skip_to_any(kEndsName);
      const Tool* tool = find_tool(name);
      cursor_.insist(cursor_.take("("));
      std::vector<std::pair<std::string, OrderedJson>> members;
      for (bool more = true; cursor_.ok() && !cursor_.take(")"); more = cursor_.take(",")) {
        const std::string key(trimmed(cursor_.skip_to_any("=,()<")));
        cursor_.insist(more && !key.empty() && cursor_.take("="));
        members.emplace_back(key, read_literal(cursor_, {}));
      }
      add_conformed(tool, name, make_object(std::move(members)));
    } while (cursor_.take(",") && !cursor_.sees("]"));
  }

  /// A name and then an object, as Gemma and Mistral write it.
  void read_named() {
    if (notation_.gemma && !cursor_.take("call:") && !cursor_.take("call ")) cursor_.take(":");
    cursor_.skip(kSpace);
    const std::string_view name = cursor_.skip_to_any(kEndsName);
    const Tool* tool = find_tool(name);
    if (cursor_.take(kMistralCallId)) cursor_.skip_to_any(kEndsName);
    cursor_.take(kMistralArguments);
    if (tool != nullptr && !markers_.close.empty() && cursor_.sees(markers_.close)) {
      return add(tool, name, OrderedJson::object());
    }
    cursor_.insist(cursor_.sees("{"));
    add_conformed(tool, name, read_literal(cursor_, notation_));
  }

  /// Steps over brackets too many, what separates two calls, and the closing marker. Returns whether that was there.
  bool read_ending() {
    while (cursor_.take("}") || cursor_.take("]")) {
    }
    if (!cursor_.take(",")) cursor_.take(";");
    cursor_.insist(!cursor_.sees("\""));  // a further member: the object was closed too early, and it would be lost
    return !markers_.close.empty() && cursor_.take(markers_.close);
  }

  Cursor& cursor_;
  const ReplyFormat& format_;
  Markers markers_;
  Notation notation_;
  bool any_name_ = false;
  std::vector<ToolCall> calls_;
};

}  // namespace

const Tool* find_tool(const ReplyFormat& format, std::string_view name) {
  for (const std::string_view spelling :
       {name, name.substr(name.find('.') + 1), name.substr(name.find_last_of(".:") + 1)}) {
    const auto tool = std::ranges::find(format.tools, spelling, &Tool::name);
    if (tool != format.tools.end()) return &*tool;
  }
  return nullptr;
}

std::vector<BareOpening> bare_openings(CallForm form) {
  if (const ListMarkers* list = list_markers_of(form)) return {{list->call.open}};
  switch (form) {
    case CallForm::tagged_json:
    case CallForm::tagged_xml: return {{kFunctionOpen}, {R"({"name")"}};
    case CallForm::llama3: return {{kFunctionOpen}, {"{", true}};
    case CallForm::gemma4: return {{"call:"}};
    case CallForm::mistral_list:
    case CallForm::mistral_named: return {{R"([{"name")", true}};
    default: return {};
  }
}

CallReading read_call(Cursor& cursor, const ReplyFormat& format, Setting setting) {
  return CallReader(cursor, format).read(setting);
}

}  // namespace bitmill::reply
