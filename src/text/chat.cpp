// Gives a template the variables that `apply_chat_template` in transformers gives it. Every string of the request is
// marked on its way in.
#include "text/chat.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "io/checkpoint.h"
#include "text/jinja/render.h"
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

Value marked(std::string_view text) { return MarkedText(unicode::repaired(text), /*marked=*/true); }

Value role_value(std::string_view role) {
  return std::ranges::count(kRoles, role) > 0 ? MarkedText(std::string(role)) : marked(role);
}

Value to_value(const OrderedJson& json) {
  if (json.is_null()) return Value::none();
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_unsigned()) return jinja::Integer{json.get<uint64_t>()};
  if (json.is_number_integer()) return jinja::Integer{json.get<int64_t>()};
  if (json.is_number()) return json.get<double>();
  if (json.is_string()) return marked(json.get_ref<const std::string&>());
  if (json.is_array()) {
    Items items;
    for (const OrderedJson& item : json) items.push_back(to_value(item));
    return Value::list(std::move(items));
  }
  Entries entries;
  for (const auto& [key, value] : json.get_ref<const OrderedJson::object_t&>())
    entries.emplace_back(marked(key), to_value(value));
  return Value::dict(std::move(entries));
}

/// A request is an argument, not a file.
Value parse(std::string_view text, std::string_view what) {
  try {
    return to_value(parse_ordered_json(text, what));
  } catch (const Error& error) {
    throw Error(ErrorKind::invalid_argument, error.what());
  }
}

/// None if absent.
Value member(const Value& object, const char* key) {
  const Value* value = object.is(Type::dict) ? object.find(key) : nullptr;
  return value != nullptr ? *value : Value::none();
}

Value with(const Value& dict, const char* key, Value value) {
  Entries entries = dict.entries();
  entries.emplace_back(key, std::move(value));
  return Value::dict(std::move(entries));
}

void require(bool holds, std::string_view what) {
  if (!holds) fail(ErrorKind::invalid_argument, "in the chat request, {}", what);
}

bool is_list_of_dicts(const Value& value) {
  return value.is(Type::list) &&
         std::ranges::all_of(value.items(), [](const Value& item) { return item.is(Type::dict); });
}

/// The OpenAI API sends a call's arguments as JSON text, and templates expect the object.
Value with_parsed_arguments(const Value& call) {
  if (const Value function = member(call, "function"); function.is(Type::dict)) {
    return with(call, "function", with_parsed_arguments(function));
  }
  const Value arguments = member(call, "arguments");
  if (!arguments.is(Type::string)) return call;
  return with(call, "arguments", parse(arguments.truthy() ? arguments.str() : "{}", "a tool call's `arguments`"));
}

Value prepare_message(const Value& given) {
  require(member(given, "role").is(Type::string), "every message needs a `role`");
  Entries entries;
  // Templates know a model's reasoning under different names.
  Value reasoning;
  for (const char* name : {"reasoning_content", "thinking", "reasoning"}) {
    if (!reasoning.present()) reasoning = member(given, name);
  }
  if (reasoning.present()) entries.emplace_back("thinking", reasoning);
  for (const auto& [key, value] : given.entries()) {
    if (value.present()) entries.emplace_back(key, value);  // templates expect a missing key, not a null
  }
  if (reasoning.present()) entries.emplace_back("reasoning_content", reasoning);
  entries.emplace_back("role", role_value(member(given, "role").str()));
  if (const Value calls = member(given, "tool_calls"); calls.present()) {
    require(is_list_of_dicts(calls), "`tool_calls` must be a list of objects");
    Items parsed;
    for (const Value& call : calls.items()) parsed.push_back(with_parsed_arguments(call));
    entries.emplace_back("tool_calls", Value::list(std::move(parsed)));
  }
  return Value::dict(std::move(entries));
}

struct ParsedTemplate {
  explicit ParsedTemplate(std::string_view text) : source(text), root(jinja::parse(text)) {}

  std::string source;
  jinja::Node root;
};

}  // namespace

struct ChatTemplate::Impl {
  [[nodiscard]] const ParsedTemplate& chosen(bool with_tools) const {
    return with_tools && for_tools ? *for_tools : standard;
  }

  [[nodiscard]] MarkedText render(Items messages, const Value& tools, const Entries& options) const {
    require(!messages.empty(), "`messages` must not be empty");
    Entries variables;
    for (const auto& [name, text] : tokens)
      variables.emplace_back(MarkedText(name), MarkedText(unicode::repaired(text)));
    variables.emplace_back("documents", Value::none());
    variables.emplace_back("add_generation_prompt", true);
    variables.insert(variables.end(), options.begin(), options.end());
    variables.emplace_back("messages", Value::list(std::move(messages)));
    variables.emplace_back("tools", tools);
    return jinja::render(chosen(tools.present()).root, Value::dict(std::move(variables)));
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

MarkedText ChatTemplate::render(std::span<const ChatMessage> messages) const {
  Items items;
  for (const ChatMessage& message : messages) {
    items.push_back(Value::dict({{"role", role_value(message.role)}, {"content", marked(message.content)}}));
  }
  return impl_->render(std::move(items), Value::none(), {});
}

MarkedText ChatTemplate::render_request(std::string_view request) const {
  if (request.empty()) fail(ErrorKind::invalid_argument, "the chat request is empty; it must be a JSON object");
  const Value body = parse(request, "the chat request");
  const Value messages = member(body, "messages");
  const Value tools = member(body, "tools");
  const Value options = member(body, "chat_template_kwargs");
  require(is_list_of_dicts(messages), "`messages` must be a list of objects");
  require(!tools.present() || is_list_of_dicts(tools), "`tools` must be a list of objects");
  require(!options.present() || options.is(Type::dict), "`chat_template_kwargs` must be an object");
  Items prepared;
  for (const Value& message : messages.items()) prepared.push_back(prepare_message(message));
  return impl_->render(std::move(prepared), tools, options.present() ? options.entries() : Entries());
}

const std::string& ChatTemplate::source(bool with_tools) const { return impl_->chosen(with_tools).source; }

}  // namespace bitmill
