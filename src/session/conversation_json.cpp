#include "session/conversation_json.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "text/exact_json.h"

namespace bitmill {
namespace {

using Words = std::initializer_list<std::string_view>;

bool is_among(std::string_view word, Words words) { return std::ranges::count(words, word) > 0; }

/// Clients send `arguments` as JSON text, and `transformers` and Ollama as the object.
ToolCall read_call(const JsonField& call) {
  const JsonField function = call["function"] ? call["function"] : call;
  const JsonField arguments = function["arguments"];
  return {function["name"].text(), arguments.is_object() ? arguments.json() : arguments.text_or_empty(),
          call["id"].text_or_empty()};
}

Message read_message(const JsonField& field) {
  Message message{field["role"].text(), read_text(field["content"])};
  for (const auto& [key, value] : field.members()) {
    // Beside those that are read above: what clients keep of a response, and hints about caching.
    if (value.is_empty() || is_among(key, {"role", "content", "id", "type", "status", "annotations", "parsed", "prefix",
                                           "cache_control", "provider_specific_fields", "reasoning_details",
                                           "thinking_blocks", "finish_reason", "index", "metadata", "timestamp"})) {
      continue;
    }
    if (is_among(key, {"reasoning_content", "reasoning", "thinking"})) {
      message.reasoning = value.text();
    } else if (key == "tool_calls") {
      for (const JsonField& call : value.items()) message.tool_calls.push_back(read_call(call));
    } else if (key == "tool_call_id") {
      message.tool_call_id = value.text();
    } else if (key == "name" || key == "tool_name") {
      message.name = value.text();
    } else if (key == "refusal") {
      message.content += value.text();
    } else if (is_among(key, {"images", "audio", "function_call"})) {
      value.refuse("is not supported", "unsupported_parameter");
    } else {
      message.fields += (message.fields.empty() ? "{" : ",") + OrderedJson(key).dump() + ":" + value.json();
    }
  }
  if (!message.fields.empty()) message.fields += '}';
  return message;
}

}  // namespace

std::string read_text(const JsonField& content) {
  if (!content.is_list()) return content.text_or_empty();
  std::string text;
  const char* separator = "";
  for (const JsonField& part : content.items()) {
    const JsonField type = part["type"];
    const bool is_refusal = type.json() == R"("refusal")";
    if (type && !is_refusal && !is_among(type.text(), {"text", "input_text", "output_text"})) {
      type.refuse("must be text: the model reads nothing else", "unsupported_value");
    }
    text.append(std::exchange(separator, "\n")).append(part[is_refusal ? "refusal" : "text"].text());
  }
  return text;
}

std::vector<Message> read_messages(const JsonField& list) {
  std::vector<Message> messages;
  for (const JsonField& message : list.items()) messages.push_back(read_message(message));
  if (messages.empty()) list.refuse("must be a list of one message or more");
  return messages;
}

std::vector<std::string> read_tools(const JsonField& list) {
  std::vector<std::string> tools;
  for (const JsonField& tool : list.items()) {
    tool["type"].allow_only({R"("function")"}, "no other tools are built in");
    static_cast<void>((tool["function"] ? tool["function"] : tool)["name"].text());
    tools.push_back(tool.json());
  }
  return tools;
}

void read_tool_choice(const JsonField& choice, Conversation& conversation) {
  if (choice.is_object()) {
    choice["type"].allow_only({R"("function")"}, "no other tools are built in");
    conversation.required_tool = (choice["function"] ? choice["function"] : choice)["name"].text();
  } else {
    choice.allow_only({R"("auto")", R"("none")", R"("required")"}, "unless it is an object that names a function");
  }
  conversation.call_required = choice.is_object() || choice.text_or_empty() == "required";
  if (conversation.call_required && conversation.tools.empty())
    choice.refuse("asks for a call, but there are no tools");
  if (choice.is_text() && choice.text() == "none") conversation.tools.clear();
}

Conversation read_conversation(JsonFields& request) {
  Conversation conversation{.messages = read_messages(request["messages"]),
                            .tools = read_tools(request["tools"]),
                            .parallel_calls = request["parallel_tool_calls"].boolean(true),
                            .reasoning_effort = request["reasoning_effort"].text_or_empty(),
                            .template_options = request["chat_template_kwargs"].object_json()};
  read_tool_choice(request["tool_choice"], conversation);
  const JsonField new_turn = request["add_generation_prompt"];
  conversation.continue_last = request["continue_final_message"].boolean(!new_turn.boolean(false));
  const bool continues = conversation.continue_last && conversation.messages.back().role == "assistant";
  if (new_turn.boolean(!continues) == continues) {
    new_turn.refuse("must be false if a last message of the assistant is continued, and otherwise true");
  }
  return conversation;
}

std::string message_json(const Message& message) {
  OrderedJson json = {{"role", message.role}, {"content", message.content}};
  if (!message.reasoning.empty()) json["reasoning_content"] = message.reasoning;
  for (const ToolCall& call : message.tool_calls) {
    const OrderedJson function = {{"name", call.name}, {"arguments", call.arguments}};
    json["tool_calls"].push_back({{"id", call.id}, {"type", "function"}, {"function", function}});
  }
  if (!message.tool_call_id.empty()) json["tool_call_id"] = message.tool_call_id;
  if (!message.name.empty()) json["name"] = message.name;
  std::string text;
  reading_json("the message", [&] {
    if (!message.fields.empty()) json.update(parse_exact_json(message.fields, "the message's fields"));
    text = json_text(json);
  });
  return text;
}

}  // namespace bitmill
