// A reader for each form. They throw at the first thing that is out of place.
#include "text/reply/tool_call.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/strings.h"
#include "io/json.h"
#include "io/limits.h"

namespace bitmill {
namespace {

constexpr size_t kNowhere = std::string_view::npos;
constexpr std::string_view kParameterOpen = "<parameter=";
constexpr std::string_view kParameterClose = "</parameter>";

void insist(bool holds) {
  if (!holds) fail(ErrorKind::invalid_argument, "the tool call is malformed");
}

class Cursor {
 public:
  explicit Cursor(std::string_view text) : rest_(text) {}

  /// Steps over white space, and then over `word` if that comes next.
  bool take(std::string_view word) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
    if (!rest_.starts_with(word)) return false;
    rest_.remove_prefix(word.size());
    return true;
  }
  /// The text before `word`, which it steps over too.
  std::string_view until(std::string_view word) { return advance(rest_.find(word), word.size()); }
  std::string_view before_any(std::string_view characters) { return advance(rest_.find_first_of(characters), 0); }
  [[nodiscard]] bool at_end() const { return trimmed(rest_).empty(); }

 private:
  std::string_view advance(size_t length, size_t skipped) {
    insist(length != kNowhere);
    return std::exchange(rest_, rest_.substr(length + skipped)).substr(0, length);
  }

  std::string_view rest_;
};

/// JSON, or the Python that templates print for earlier calls and models imitate. Anything else is text.
OrderedJson literal(std::string_view text) {
  const std::string_view word = trimmed(text);
  if (word == "True" || word == "False") return word == "True";
  if (word == "None") return nullptr;
  return OrderedJson::accept(word) ? parse_ordered_json(word, "an argument") : OrderedJson(text);
}

ToolCall make_call(std::string_view name, const OrderedJson& arguments) {
  insist(!trimmed(name).empty() && arguments.is_object());
  return {std::string(trimmed(name)), arguments.dump()};
}

ToolCall read_json_call(std::string_view body) {
  const OrderedJson call = parse_ordered_json(body, "the call");
  insist(call.contains("name") && call["name"].is_string());
  const auto& name = call["name"].get_ref<const std::string&>();
  const auto given = call.find(call.contains("arguments") ? "arguments" : "parameters");
  if (given == call.end()) {
    insist(call.size() == 1 + call.count("type"));  // or the arguments are somewhere else, and would be lost
    return {name, "{}"};
  }
  return make_call(name, given->is_string() ? literal(given->get_ref<const std::string&>()) : *given);
}

OrderedJson xml_value(std::string_view text, std::string_view parameter, const Tool* tool) {
  if (text.starts_with('\n')) text.remove_prefix(1);
  if (text.ends_with('\n')) text.remove_suffix(1);
  if (tool == nullptr) return literal(text);
  const auto found = tool->text_parameters.find(parameter);
  const bool is_text = found != tool->text_parameters.end() && !(found->second && (text == "null" || text == "None"));
  return is_text ? OrderedJson(text) : literal(text);
}

ToolCall read_xml_call(std::string_view body, std::span<const Tool> tools) {
  Cursor cursor(body);
  insist(cursor.take("<function="));
  const std::string_view name = trimmed(cursor.until(">"));
  const auto tool = std::ranges::find(tools, name, &Tool::name);
  OrderedJson arguments = OrderedJson::object();
  while (cursor.take(kParameterOpen)) {
    const std::string key(trimmed(cursor.until(">")));
    arguments[key] = xml_value(cursor.until(kParameterClose), key, tool == tools.end() ? nullptr : &*tool);
  }
  insist(cursor.take("</function>") && cursor.at_end());
  return make_call(name, arguments);
}

OrderedJson gemma_value(Cursor& cursor, int depth) {
  insist(depth < limits::kJsonDepth);
  if (cursor.take(kGemmaQuote)) return cursor.until(kGemmaQuote);
  const bool is_object = cursor.take("{");
  if (!is_object && !cursor.take("[")) return literal(trimmed(cursor.before_any(",]}")));
  OrderedJson value = is_object ? OrderedJson::object() : OrderedJson::array();
  for (bool more = true; !cursor.take(is_object ? "}" : "]"); more = cursor.take(",")) {
    insist(more);
    if (!is_object) {
      value.push_back(gemma_value(cursor, depth + 1));
      continue;
    }
    const std::string key(cursor.take(kGemmaQuote) ? cursor.until(kGemmaQuote) : trimmed(cursor.before_any(":")));
    insist(cursor.take(":"));
    value[key] = gemma_value(cursor, depth + 1);
  }
  return value;
}

ToolCall read_gemma_call(std::string_view body) {
  Cursor cursor(body);
  insist(cursor.take("call:"));
  const std::string_view name = cursor.before_any("{");
  const OrderedJson arguments = gemma_value(cursor, 0);
  insist(cursor.at_end());
  return make_call(name, arguments);
}

/// Where the JSON string that opens at `quote` closes: the text's size or more if it does not.
size_t closing_quote(std::string_view text, size_t quote) {
  size_t at = quote + 1;
  while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
  return at;
}

bool is_json(std::string_view body) { return trimmed(body).starts_with('{'); }

}  // namespace

std::optional<ToolCall> parse_tool_call(CallForm form, std::string_view body, std::span<const Tool> tools) {
  try {
    if (form == CallForm::gemma4) return read_gemma_call(body);
    ToolCall call = is_json(body) ? read_json_call(body) : read_xml_call(body, tools);
    // With no marker, only its name tells a call from an answer that happens to be JSON.
    insist(form != CallForm::llama3 || std::ranges::count(tools, call.name, &Tool::name) > 0);
    return call;
  } catch (const Error&) {
    return std::nullopt;
  }
}

bool ends_within_text(CallForm form, std::string_view body) {
  if (form == CallForm::gemma4) {
    bool within = false;
    for (size_t at = body.find(kGemmaQuote); at != kNowhere; at = body.find(kGemmaQuote, at + 1)) within = !within;
    return within;
  }
  if (!is_json(body)) {
    const size_t open = body.rfind(kParameterOpen);
    return open != kNowhere && body.find(kParameterClose, open) == kNowhere;
  }
  for (size_t at = body.find('"'); at != kNowhere; at = body.find('"', at + 1)) {
    at = closing_quote(body, at);
    if (at >= body.size()) return true;
  }
  return false;
}

size_t json_object_length(std::string_view text) {
  int64_t depth = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '"') {
      at = closing_quote(text, at);
    } else if (text[at] == '{') {
      ++depth;
    } else if (text[at] == '}' && --depth == 0) {
      return at + 1;
    }
  }
  return 0;
}

}  // namespace bitmill
