// Gives a template the variables that `transformers` does. Every text of the conversation is marked on its way in.
#include "text/chat.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "io/checkpoint.h"
#include "text/chat_fit.h"
#include "text/chat_images.h"
#include "text/exact_json.h"
#include "text/jinja/from_json.h"
#include "text/jinja/render.h"
#include "text/reply/format.h"
#include "text/settings.h"
#include "text/unicode.h"

namespace bitmill {
namespace {

using jinja::Entries;
using jinja::Items;
using jinja::Type;
using jinja::Value;

/// Templates build control tokens from these, as in `'<|' + message.role + '|>'`, so they go unmarked.
constexpr std::array<std::string_view, 8> kRoles = {"system", "developer", "user",     "assistant",
                                                    "model",  "tool",      "function", "ipython"};
constexpr std::array<std::string_view, 7> kEfforts = {"none", "minimal", "low", "medium", "high", "xhigh", "max"};
/// Follows the text that is to be continued. Whether its space survives shows whether the template trims that text.
constexpr std::string_view kContinueHere = "zq7continue ";

std::string checked(std::string text) {
  require_utf8(text, "a message");
  return text;
}

Value marked(const std::string& text) { return MarkedText(checked(text), /*marked=*/true); }

Value object_value(std::string_view json, std::string_view what) {
  try {
    Value value = jinja::from_json(parse_exact_json(json, what));
    if (value.is(Type::dict)) return value;
  } catch (const Error& error) {
    throw Error(ErrorKind::invalid_argument, error.what());  // it is an argument, not a file
  }
  fail(ErrorKind::invalid_argument, "{} must be a JSON object", what);
}

/// Templates expect the arguments as an object. Those of a call that was cut off or garbled are none, and go in as
/// text.
Value call_value(const ToolCall& call) {
  const std::optional<OrderedJson> parsed = parse_arguments(checked(call.arguments));
  const Value arguments = parsed ? jinja::from_json(*parsed) : Value::dict({{"arguments", marked(call.arguments)}});
  Entries entries{{"type", "function"},
                  {"function", Value::dict({{"name", marked(call.name)}, {"arguments", arguments}})}};
  if (!call.id.empty()) entries.emplace(entries.begin(), "id", marked(call.id));
  return Value::dict(std::move(entries));
}

/// As LFM2 writes calls, for those of its templates that leave them out.
MarkedText in_python(std::span<const ToolCall> calls) {
  std::string list;
  for (const ToolCall& call : calls) {
    list.append(list.empty() ? "" : ", ").append(call.name).append("(");
    const OrderedJson arguments = parse_arguments(call.arguments).value_or(OrderedJson{{"arguments", call.arguments}});
    for (const auto& [key, value] : arguments.items()) {
      list.append(list.ends_with('(') ? "" : ", ").append(key).append("=").append(json_text(value));
    }
    list += ')';
  }
  const auto [open, close] = reply::call_markers(CallForm::pythonic);
  MarkedText text{std::string(open)};
  text.append(checked("[" + list + "]"), /*marked=*/true);
  text.append(close);
  return text;
}

/// The APIs let a tool do without one, but some templates do not.
std::string with_description(const std::string& tool) {
  OrderedJson whole = parse_exact_json(tool, "a tool");
  OrderedJson& function = whole.contains("function") ? whole["function"] : whole;
  if (function.is_object() && function["description"].is_null()) function["description"] = "";
  return json_text(whole);
}

struct ParsedTemplate {
  explicit ParsedTemplate(std::string_view text) : source(text), root(jinja::parse(text)) {
    // Some templates for images take a text only as a list of parts, and find none in a string.
    needs_parts = quotes("image") && !shows_question();
    needs_parts = needs_parts && shows_question();
  }

  [[nodiscard]] bool shows_question() const try {
    return render(std::array{Message{"user", "zq7"}}, {}).str().find("zq7") != std::string::npos;
  } catch (const Error&) {
    return false;
  }

  [[nodiscard]] bool mentions(std::string_view word) const { return source.find(word) != std::string::npos; }
  [[nodiscard]] bool quotes(std::string_view word) const {
    return mentions(fmt::format("'{}'", word)) || mentions(fmt::format("\"{}\"", word));
  }

  [[nodiscard]] const char* effort_variable() const {
    return mentions("reasoning_strength") && !mentions("reasoning_effort") ? "reasoning_strength" : "reasoning_effort";
  }

  [[nodiscard]] MarkedText assistant_text(const Message& message) const {
    MarkedText text = mark_assistant_text(checked(message.content));
    if (!message.tool_calls.empty() && !mentions("tool_calls") && call_form_of(source) == CallForm::pythonic) {
      text.append(in_python(message.tool_calls));
    }
    return text;
  }

  [[nodiscard]] Value message_value(const Message& message, const text::ImageTags& images) const {
    const std::string role = message.role == "developer" && !mentions(message.role) ? "system" : message.role;
    const MarkedText content =
        role == "assistant" ? assistant_text(message) : MarkedText(checked(message.content), /*marked=*/true);
    Entries entries{
        {"role", std::ranges::count(kRoles, role) > 0 ? MarkedText(role) : marked(role)},
        {"content", needs_parts || images.has_parts(message.content) ? images.parts(content) : Value(content)}};
    const auto add = [&](const char* key, const std::string& text) {
      if (!text.empty()) entries.emplace_back(key, marked(text));
    };
    for (const char* key : {"reasoning_content", "reasoning", "thinking"}) add(key, message.reasoning);
    Items calls;
    for (const ToolCall& call : message.tool_calls) calls.push_back(call_value(call));
    if (!calls.empty()) entries.emplace_back("tool_calls", Value::list(std::move(calls)));
    add("tool_call_id", message.tool_call_id);
    add("name", message.name);
    if (message.fields.empty()) return Value::dict(std::move(entries));
    for (const Value fields = object_value(message.fields, "a message's fields");
         const auto& field : fields.entries()) {
      if (!mentions(field.first.str())) {
        fail(ErrorKind::invalid_argument, "the chat template does not read a message's `{}`", field.first.str());
      }
      entries.push_back(field);
    }
    return Value::dict(std::move(entries));
  }

  [[nodiscard]] MarkedText render(std::span<const Message> messages, Entries variables,
                                  const text::ImageTags& images = {}) const {
    Items items;
    for (const Message& message : messages) items.push_back(message_value(message, images));
    variables.emplace_back("messages", Value::list(std::move(items)));
    return jinja::render(root, Value::dict(std::move(variables)));
  }

  /// The usual three levels count unless the template rejects them, and the others only if it names them.
  [[nodiscard]] bool has_effort(std::string_view level, Entries variables) const {
    if (level != "low" && level != "medium" && level != "high" && !quotes(level)) return false;
    variables.emplace_back(effort_variable(), MarkedText(std::string(level)));
    try {
      static_cast<void>(render(std::array{Message{"user", "?"}}, std::move(variables)));
      return true;
    } catch (const Error&) {
      return false;
    }
  }

  void add_effort(const std::string& effort, Entries& variables) const {
    const int64_t asked = std::ranges::find(kEfforts, effort) - kEfforts.begin();
    if (asked == std::ssize(kEfforts) && !quotes(effort)) {
      fail(ErrorKind::invalid_argument,
           "the reasoning effort '{}' is not none, minimal, low, medium, high, xhigh or max", effort);
    }
    if (mentions("enable_thinking")) variables.emplace_back("enable_thinking", effort != "none");
    if (!mentions(effort_variable())) return;
    std::vector<std::string_view> nearest{effort};
    for (int64_t step = 1; step < std::ssize(kEfforts) && (asked > 0 || !mentions("enable_thinking")); ++step) {
      for (const int64_t level : {asked + step, asked - step}) {
        if (level > 0 && level < std::ssize(kEfforts)) nearest.push_back(kEfforts[level]);
      }
    }
    const auto found = std::ranges::find_if(nearest, [&](auto level) { return has_effort(level, variables); });
    if (found != nearest.end()) variables.emplace_back(effort_variable(), marked(std::string(*found)));
  }

  std::string source;
  jinja::Node root;
  bool needs_parts = false;
};

MarkedText cut_for_continuing(const MarkedText& prompt) {
  const std::string& text = prompt.str();
  size_t end = text.rfind(trimmed(kContinueHere));
  if (end == std::string::npos) fail(ErrorKind::invalid_argument, "the chat template cannot continue the last message");
  if (text.compare(end, kContinueHere.size(), kContinueHere) != 0)
    end = unicode::skip_back(text, end, unicode::is_space);
  return prompt.slice(0, end);
}

}  // namespace

struct ChatTemplate::Impl {
  [[nodiscard]] const ParsedTemplate& chosen(bool with_tools) const {
    return with_tools && for_tools ? *for_tools : standard;
  }

  [[nodiscard]] Entries variables(std::span<const std::string> tools) const {
    Entries entries{{"documents", Value::none()}, {"add_generation_prompt", true}};
    for (const auto& [name, text] : tokens) entries.emplace_back(MarkedText(name), MarkedText(unicode::repaired(text)));
    Items items;
    for (const std::string& tool : tools) items.push_back(object_value(tool, "a tool"));
    entries.emplace_back("tools", tools.empty() ? Value::none() : Value::list(std::move(items)));
    return entries;
  }

  text::NamedTexts tokens;
  ParsedTemplate standard;
  std::optional<ParsedTemplate> for_tools;
};

bool ChatTemplate::present_in(const Checkpoint& checkpoint) {
  return text::read_chat_templates(checkpoint).contains("default");
}

ChatTemplate::ChatTemplate(const Checkpoint& checkpoint) {
  text::NamedTexts sources = text::read_chat_templates(checkpoint);
  if (!sources.contains("default")) {
    fail(ErrorKind::unsupported, "{} has no chat template; give one with --template, or use --raw",
         checkpoint.path().string());
  }
  Impl impl{text::read_named_tokens(checkpoint), ParsedTemplate(sources["default"])};
  if (sources.contains("tool_use")) impl.for_tools.emplace(sources["tool_use"]);
  impl_ = std::make_shared<const Impl>(std::move(impl));
}

ChatTemplate::ChatTemplate(const Checkpoint& checkpoint, std::string_view source)
    : impl_(std::make_shared<const Impl>(Impl{text::read_named_tokens(checkpoint), ParsedTemplate(source)})) {}

ChatPrompt ChatTemplate::render(const Conversation& conversation, std::string_view placeholder) const {
  std::vector<Message> messages = conversation.messages;
  if (messages.empty()) fail(ErrorKind::invalid_argument, "the conversation has no messages");
  const ParsedTemplate& chosen = impl_->chosen(!conversation.tools.empty());
  if (placeholder.empty() && std::ranges::any_of(messages, [](auto& message) { return !message.images.empty(); })) {
    fail(ErrorKind::invalid_argument,
         "the prompt for an image depends on the model's vision tower, which is not at hand");
  }
  const text::ImageTags images(messages, chosen.mentions(placeholder) ? placeholder : "");
  const bool teaches = !conversation.tools.empty() && !chosen.mentions("tools");
  if (teaches) messages = text::with_tools_explained(messages, conversation.tools);
  const CallForm form = call_form_of(chosen.source);
  if (form == CallForm::kimi) messages = text::with_names_as_ids(messages);
  std::vector<std::string> tools = conversation.tools;
  if (ReplyFormat{.calls = form}.has_messages()) std::ranges::transform(tools, tools.begin(), with_description);
  Entries variables = impl_->variables(tools);
  if (!conversation.reasoning_effort.empty()) chosen.add_effort(conversation.reasoning_effort, variables);

  Message& last = messages.back();
  bool continues =
      conversation.continue_last && last.role == "assistant" && conversation.messages.back().tool_calls.empty();
  if (!conversation.template_options.empty()) {
    const Value options = object_value(conversation.template_options, "the template's options");
    variables.insert(variables.end(), options.entries().begin(), options.entries().end());
    continues &= options.find("add_generation_prompt") == nullptr;  // whoever sets it wants the turn closed
  }
  if (continues && last.content.empty() && last.reasoning.empty()) {
    messages.pop_back();
    continues = false;
  } else if (continues) {
    (last.content.empty() ? last.reasoning : last.content) += kContinueHere;
    variables.emplace_back("add_generation_prompt", false);
  }
  const MarkedText prompt =
      text::render_whole(std::move(messages), [&](auto fitted) { return chosen.render(fitted, variables, images); });
  ChatPrompt result{continues ? cut_for_continuing(prompt) : prompt, continues, teaches};
  result.images = images.places_in(result.text);
  return result;
}

void ChatTemplate::require_useful() const {
  text::require_question_in_prompt(
      [&](auto messages) { return impl_->standard.render(messages, impl_->variables({})); });
}

const std::string& ChatTemplate::source(bool with_tools) const { return impl_->chosen(with_tools).source; }

}  // namespace bitmill
