// Reads a request for a response. Its items become the messages, calls and results of a conversation.
#include <fmt/core.h>

#include <algorithm>

#include "server/dialects/json_text.h"
#include "server/dialects/responses.h"
#include "session/conversation_json.h"

namespace bitmill::server::responses {
namespace {

constexpr size_t kMaxNameBytes = 256;

std::string full_name(const std::string& space, const std::string& name) {
  return space.empty() ? name : space + "__" + name;
}

/// The assistant's turn comes as several items: its reasoning, its text, and each call.
Message& assistant_turn(std::vector<Message>& messages, bool for_call) {
  const Message* last = messages.empty() ? nullptr : &messages.back();
  const bool goes_on =
      last != nullptr && last->role == "assistant" && (for_call || (last->content.empty() && last->tool_calls.empty()));
  return goes_on ? messages.back() : messages.emplace_back(Message{"assistant"});
}

void read_item(const JsonField& item, std::vector<Message>& messages) {
  const std::string type = item["type"].text_or_empty();
  if (type.empty() || type == "message") {
    item["role"].allow_only({R"("user")", R"("assistant")", R"("system")", R"("developer")"}, "there is no other");
    const std::string& role = item["role"].text();
    if (!item["content"]) item["content"].refuse("is missing");
    read_content(item["content"],
                 role == "assistant" ? assistant_turn(messages, false) : messages.emplace_back(Message{role}));
  } else if (type == "reasoning") {
    std::string& reasoning = assistant_turn(messages, false).reasoning;
    for (const JsonField& part : item[item["content"].is_empty() ? "summary" : "content"].items()) {
      reasoning += part["text"].text();
    }
  } else if (type == "function_call") {
    assistant_turn(messages, true)
        .tool_calls.push_back({full_name(item["namespace"].text_or_empty(), item["name"].text()),
                               item["arguments"].text_or_empty(), item["call_id"].text()});
  } else if (type == "function_call_output") {
    read_content(item["output"],
                 messages.emplace_back(Message{.role = "tool", .tool_call_id = item["call_id"].text()}));
  } else {
    item["type"].refuse("must be message, reasoning, function_call or function_call_output", "unsupported_value");
  }
}

std::vector<Message> read_history(RequestBody& body, const Target& target) {
  std::vector<Message> messages;
  if (const JsonField id = body["previous_response_id"]) {
    const ResponseStore::History earlier = target.responses.find(target.client, id.text());
    if (!earlier)
      id.refuse("names no response that is still stored; send the whole input", "previous_response_not_found");
    messages = *earlier;
  }
  const JsonField input = body["input"];
  if (input.is_text()) messages.push_back({"user", input.text()});
  for (const JsonField& item : input.is_text() ? std::vector<JsonField>() : input.items()) read_item(item, messages);
  if (messages.empty()) input.refuse("must be a string, or a list of one item or more");
  return messages;
}

void read_tool(const JsonField& tool, const std::string& space, Conversation& conversation, ResponseShape& shape) {
  if (is_web_search(tool)) return;
  // A namespace's name is repeated for each of its tools.
  if (tool["name"].text_or_empty().size() > kMaxNameBytes) {
    tool["name"].refuse(fmt::format("may have at most {} bytes", kMaxNameBytes));
  }
  if (space.empty() && tool["type"].text() == "namespace") {
    for (const JsonField& member : tool["tools"].items()) read_tool(member, tool["name"].text(), conversation, shape);
    return;
  }
  tool["type"].allow_only({R"("function")"}, "no other tools are built in");
  const std::string name = full_name(space, tool["name"].text());
  if (!space.empty()) shape.namespaced[name] = {space, tool["name"].text()};
  conversation.tools.push_back(function_tool(name, tool, tool["parameters"]));
}

std::string repeated_settings(RequestBody& body) {
  std::string settings;
  for (const auto& [key, fallback] : {std::pair{"tools", "[]"},
                                      {"tool_choice", R"("auto")"},
                                      {"parallel_tool_calls", "true"},
                                      {"store", "true"},
                                      {"metadata", "{}"},
                                      {"text", R"({"format":{"type":"text"}})"}}) {
    append_item(settings, fmt::format(R"("{}":{})", key, body[key] ? body[key].json() : fallback));
  }
  for (const char* key :
       {"instructions", "previous_response_id", "max_output_tokens", "temperature", "top_p", "reasoning"}) {
    append_item(settings, fmt::format(R"("{}":{})", key, body[key].json()));
  }
  return settings;
}

void read_the_rest(RequestBody& body) {
  body.ignore({"model", "user", "safety_identifier", "service_tier", "prompt_cache_retention", "prompt_cache_options",
               "stream_options", "max_tool_calls", "client_metadata"});
  body["background"].allow_only({"false"}, "a response is made while its client waits");
  body["truncation"].allow_only({R"("disabled")", R"("auto")"}, "there is no other");
  body["top_logprobs"].allow_only({"0"}, "/v1/chat/completions has the logprobs");
  for (const JsonField& extra : body["include"].items()) {
    if (extra.text() == "message.output_text.logprobs") extra.refuse("is not supported; /v1/chat/completions has them");
  }
  body.refuse_unread();
}

}  // namespace

Work read_response(RequestBody& body, const Target& target) {
  require_chat(target);
  ResponseShape shape{.settings = repeated_settings(body)};
  Conversation conversation{.messages = read_history(body, target),
                            .parallel_calls = body["parallel_tool_calls"].boolean(true),
                            .reasoning_effort = body["reasoning"]["effort"].text_or_empty(),
                            .template_options = body["chat_template_kwargs"].object_json()};
  // A stored answer is finished: only one that the client has begun is continued.
  conversation.continue_last = !body["input"].is_empty();
  if (body["store"].boolean(true)) shape.history = conversation.messages;
  if (std::string instructions = body["instructions"].text_or_empty(); !instructions.empty()) {
    conversation.messages.insert(conversation.messages.begin(), {"system", std::move(instructions)});
  }
  for (const JsonField& tool : body["tools"].items()) read_tool(tool, "", conversation, shape);
  read_tool_choice(body["tool_choice"], conversation);

  Query query = query_for(body, target);
  query.input = std::move(conversation);
  read_sampling(body, query.options);
  query.options.max_tokens = read_max_tokens(body["max_output_tokens"]);
  read_response_format(body["text"]["format"], query.options);
  Generating work{.stream = body["stream"].boolean(false)};
  work.held_bytes = 2 * std::ssize(shape.settings) + (shape.history ? ResponseStore::bytes_of(*shape.history) : 0);
  start_anew_if_constrained(query);
  read_the_rest(body);
  add_choices(work, query, body["input"], target);
  work.writer = make_writer(std::move(shape), target);
  return work;
}

}  // namespace bitmill::server::responses
