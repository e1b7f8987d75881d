#include "server/prompts.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "server/json_text.h"
#include "text/exact_json.h"

namespace bitmill::server {
namespace {

constexpr size_t kMaxListItems = 1 << 16;  // messages, parts or tools
constexpr std::string_view kUnconstrained = "the model's output is not constrained";

bool mentions(std::string_view source, std::string_view word) { return source.find(word) != std::string_view::npos; }

std::string member(std::string_view key, std::string_view json) { return fmt::format("{}:{}", json_string(key), json); }

/// Most templates know only strings, and would print a list as Python does.
std::string joined_content(const Field& content) {
  if (!content) return {};
  if (!content.is_list()) return content.text();
  std::string text;
  const char* separator = "";
  for (const Field& part : content.items(kMaxListItems)) {
    part["type"].allow_only({R"("text")"}, "the model reads only text");
    text.append(std::exchange(separator, "\n")).append(part["text"].text());
  }
  return text;
}

/// Many templates skip a role that they do not know, and the message would be lost.
std::string role_of(const Field& field, std::string_view source) {
  constexpr std::array<std::string_view, 5> kRoles = {"system", "developer", "user", "assistant", "tool"};
  const std::string& role = field.text();
  if (std::ranges::count(kRoles, role) == 0) field.refuse("must be system, developer, user, assistant or tool");
  return role == "developer" && !mentions(source, role) ? "system" : role;
}

std::string message_json(const Field& message, std::string_view source) {
  const std::string role = role_of(message["role"], source);
  const Field content = message["content"];
  if (!content && role != "assistant") content.refuse("is missing");
  std::string json = member("role", json_string(role)) + "," + member("content", json_string(joined_content(content)));
  for (const auto& [key, value] : message.members()) {
    if (!value || key == "role" || key == "content") continue;
    if (key == "audio" || key == "function_call") value.refuse("is not supported", "unsupported_parameter");
    if (key != "tool_calls" || !value.items(kMaxListItems).empty()) append_item(json, member(key, value.json()));
  }
  return "{" + json + "}";
}

Tool read_tool(const Field& field) {
  field["type"].allow_only({R"("function")"}, "no other tools are built in");
  const Field function = field["function"];
  function["strict"].allow_only({"false"}, kUnconstrained);
  return make_tool(function["name"].text(),
                   parse_exact_json(function["parameters"] ? function["parameters"].json() : "null", "a tool"));
}

ReplyFormat read_tools(RequestBody& body, const ChatTemplate& chat) {
  const Field tools = body["tools"];
  const Field choice = body["tool_choice"];
  choice.allow_only({R"("auto")", R"("none")"}, kUnconstrained);
  ReplyFormat format{.single_call = !body["parallel_tool_calls"].boolean(true)};
  if (choice && choice.text() == "none") return format;
  for (const Field& tool : tools.items(kMaxListItems)) format.tools.push_back(read_tool(tool));
  if (format.tools.empty()) return format;
  format.calls = call_form_of(chat.source(/*with_tools=*/true));
  if (format.calls == CallForm::none) {
    tools.refuse(
        "needs a chat template that writes calls as Qwen, Hermes, Llama 3 or Gemma 4 do, and this one does not",
        "unsupported_parameter");
  }
  return format;
}

std::string template_options(RequestBody& body, std::string_view source) {
  std::string json;
  if (const Field effort = body["reasoning_effort"]; effort && mentions(source, "reasoning_effort")) {
    json = member("reasoning_effort", json_string(effort.text()));
  } else if (effort) {
    effort.allow_only({R"("none")"}, "the model's chat template has no levels of reasoning");
    json = member("enable_thinking", "false");
  }
  for (const auto& [key, value] : body["chat_template_kwargs"].members()) append_item(json, member(key, value.json()));
  return json;
}

}  // namespace

std::vector<Field> split_inputs(const Field& field) {
  if (field.is_text() || field.starts_with_number()) return {field};
  std::vector<Field> inputs = field.is_list() ? field.items(kMaxInputs) : std::vector<Field>();
  if (inputs.empty()) field.refuse("must be a string, a list of token ids, or a list of those that is not empty");
  return inputs;
}

std::vector<int32_t> read_tokens(const Field& input, const ServedModel& model, EncodeOptions options) {
  std::vector<int32_t> ids =
      input.is_list() ? input.token_ids(model.vocab) : model.tokenizer.encode(input.text(), options);
  if (ids.empty()) input.refuse("has no tokens");
  return ids;
}

Conversation read_conversation(RequestBody& body, const ChatTemplate& chat) {
  ReplyFormat format = read_tools(body, chat);
  const std::string& source = chat.source(!format.tools.empty());
  std::string messages;
  for (const Field& message : body["messages"].items(kMaxListItems)) {
    append_item(messages, message_json(message, source));
  }
  if (messages.empty()) body["messages"].refuse("must be a list of one message or more");
  return {fmt::format(R"({{"messages":[{}],"tools":{},"chat_template_kwargs":{{{}}}}})", messages,
                      format.tools.empty() ? "null" : body["tools"].json(), template_options(body, source)),
          std::move(format)};
}

}  // namespace bitmill::server
