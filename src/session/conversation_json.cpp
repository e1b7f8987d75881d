#include "session/conversation_json.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/base64.h"
#include "base/percent.h"
#include "base/strings.h"
#include "media/image/header.h"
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

std::string from_base64(const JsonField& field, std::string_view text) {
  std::optional<std::string> file = decode_base64(text);
  if (!file) field.refuse("must hold an image in base64");
  return *std::move(file);
}

std::string read_data_url(const JsonField& field) {
  const std::string_view url = field.text();
  const size_t comma = url.find(',');
  if (comma == std::string_view::npos || lowercase(url.substr(0, 5)) != "data:" ||
      !lowercase(url.substr(0, comma)).ends_with(";base64")) {
    field.refuse("must be a data: URL with the image in base64; no other address is opened", "unsupported_value");
  }
  return from_base64(field, percent_decoded(url.substr(comma + 1)));
}

std::string_view text_of_part(const JsonField& part) {
  const JsonField type = part["type"];
  const bool is_refusal = type.json() == R"("refusal")";
  if (type && !is_refusal && !is_among(type.text(), {"text", "input_text", "output_text"})) {
    type.refuse("names a kind of part that the model cannot read here", "unsupported_value");
  }
  return part[is_refusal ? "refusal" : "text"].text();
}

OrderedJson content_json(const Message& message) {
  if (message.images.empty()) return message.content;
  OrderedJson parts = OrderedJson::array();
  size_t done = 0;
  const auto add_text = [&](size_t end) {
    if (end > done) parts.push_back({{"type", "text"}, {"text", message.content.substr(done, end - done)}});
    done = std::max(done, end);
  };
  for (const auto& [file, offset] : message.images) {
    add_text(std::min(offset, message.content.size()));
    const auto url =
        fmt::format("data:{};base64,{}", image_media_type(file), encode_base64(std::as_bytes(std::span(file))));
    parts.push_back({{"type", "image_url"}, {"image_url", {{"url", url}}}});
  }
  add_text(message.content.size());
  return parts;
}

Message read_message(const JsonField& field) {
  Message message{field["role"].text()};
  read_content(field["content"], message);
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
    } else if (key == "images") {
      read_image_list(value, message);
    } else if (is_among(key, {"audio", "function_call"})) {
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
  for (const JsonField& part : content.items()) text.append(std::exchange(separator, "\n")).append(text_of_part(part));
  return text;
}

void append_text(Message& message, std::string_view text) {
  const size_t start = message.images.empty() ? 0 : message.images.back().offset;
  message.content.append(message.content.size() > start ? "\n" : "").append(text);
}

bool read_image_part(const JsonField& part, Message& message) {
  if (!part["type"].is_text() || !is_among(part["type"].text(), {"image", "image_url", "input_image"})) return false;
  std::string file;
  if (const JsonField source = part["source"]) {
    source["type"].allow_only({R"("base64")"}, "no address is opened");
    file = from_base64(source["data"], source["data"].text());
  } else {
    const JsonField url = part["image_url"];
    file = read_data_url(url.is_object() ? url["url"] : url);
  }
  message.images.push_back({std::move(file), message.content.size()});
  return true;
}

void read_image_list(const JsonField& list, Message& message) {
  std::vector<Image> images;
  for (const JsonField& item : list.items()) {
    images.push_back({item.text().starts_with("data:") ? read_data_url(item) : from_base64(item, item.text())});
  }
  message.images.insert(message.images.begin(), std::make_move_iterator(images.begin()),
                        std::make_move_iterator(images.end()));
}

void read_part(const JsonField& part, Message& message) {
  if (!read_image_part(part, message)) append_text(message, text_of_part(part));
}

void read_content(const JsonField& content, Message& message) {
  if (!content.is_list()) return append_text(message, content.text_or_empty());
  for (const JsonField& part : content.items()) read_part(part, message);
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
  OrderedJson json = {{"role", message.role}, {"content", content_json(message)}};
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
