// Reads a request for a response. Its items become the messages, calls and results of a conversation.
#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "server/dialects/json_text.h"
#include "server/dialects/responses.h"
#include "session/conversation_json.h"

namespace bitmill::server::responses {
namespace {

constexpr size_t kMaxNameBytes = 256;

std::string full_name(const std::string& space, const std::string& name) {
  return space.empty() ? name : space + "__" + name;
}

/// Adds items to a conversation. An assistant's turn comes as several: its reasoning, its texts and each call, in the
/// order in which the model wrote them.
class ItemReader {
 public:
  ItemReader(std::vector<Message>& messages, const Target& target)
      : messages_(&messages), target_(&target), stored_(messages.size()) {}

  void read(const JsonField& item) {
    const std::string type = item["type"].text_or_empty();
    if (type == "item_reference" || (type.empty() && !item["role"] && item["id"])) return read_reference(item["id"]);
    const bool is_message = type.empty() || type == "message";
    if (is_message) {
      item["role"].allow_only({R"("user")", R"("assistant")", R"("system")", R"("developer")"}, "there is no other");
      const std::string& role = item["role"].text();
      if (!item["content"]) item["content"].refuse("is missing");
      read_content(item["content"],
                   role == "assistant" && !after_message_ ? assistant_turn() : messages_->emplace_back(Message{role}));
    } else if (type == "reasoning") {
      std::string& reasoning = assistant_turn().reasoning;
      for (const JsonField& part : item[item["content"].is_empty() ? "summary" : "content"].items()) {
        reasoning += part["text"].text();
      }
    } else if (type == "function_call") {
      assistant_turn().tool_calls.push_back({full_name(item["namespace"].text_or_empty(), item["name"].text()),
                                             item["arguments"].text_or_empty(), item["call_id"].text()});
    } else if (type == "function_call_output") {
      read_content(item["output"],
                   messages_->emplace_back(Message{.role = "tool", .tool_call_id = item["call_id"].text()}));
    } else {
      item["type"].refuse("must be message, reasoning, function_call, function_call_output or item_reference",
                          "unsupported_value");
    }
    after_message_ = is_message;
  }

 private:
  Message& assistant_turn() {
    const bool goes_on = messages_->size() > stored_ && messages_->back().role == "assistant";
    return goes_on ? messages_->back() : messages_->emplace_back(Message{"assistant"});
  }

  void read_reference(const JsonField& id) {
    // Or a small request could stand for more than all memory.
    if (!referred_.insert(id.text()).second) id.refuse("names an item for the second time");
    const std::optional<std::string> json = target_->responses.find_item(target_->client, id.text());
    if (!json) id.refuse("names no item that is still stored; send the item itself");
    RequestBody stored(R"({"item":)" + *json + "}");
    read(stored["item"]);
  }

  std::vector<Message>* messages_;
  const Target* target_;
  size_t stored_;  // messages, which are finished
  bool after_message_ = false;
  std::set<std::string> referred_;
};

std::vector<Message> read_history(RequestBody& body, const Target& target) {
  std::vector<Message> messages;
  if (const JsonField id = body["previous_response_id"]) {
    std::optional<std::vector<Message>> earlier = target.responses.find_history(target.client, id.text());
    if (!earlier)
      id.refuse("names no response that is still stored; send the whole input", "previous_response_not_found");
    messages = *std::move(earlier);
  }
  const JsonField input = body["input"];
  ItemReader items(messages, target);
  if (input.is_text()) messages.push_back({"user", input.text()});
  for (const JsonField& item : input.is_text() ? std::vector<JsonField>() : input.items()) items.read(item);
  if (messages.empty()) input.refuse("must be a string, or a list of one item or more");
  return messages;
}

bool continues_last(const Conversation& conversation, RequestBody& body) {
  const Message& last = conversation.messages.back();
  return conversation.continue_last && last.role == "assistant" && last.tool_calls.empty() &&
         !body["chat_template_kwargs"]["add_generation_prompt"];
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
  ResponseShape shape{.settings = repeated_settings(body), .previous_id = body["previous_response_id"].text_or_empty()};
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
  read_sampling(body, query);
  query.options.max_tokens = read_max_tokens(body["max_output_tokens"]);
  read_response_format(body["text"]["format"], query.options);
  Generating work{.stream = body["stream"].boolean(false)};
  work.held_bytes = 2 * std::ssize(shape.settings) + (shape.history ? ResponseStore::bytes_of(*shape.history) : 0);
  start_anew_if_constrained(query);
  shape.continues = continues_last(std::get<Conversation>(query.input), body);
  read_the_rest(body);
  add_choices(work, query, body["input"], target);
  work.writer = make_writer(std::move(shape), target);
  return work;
}

}  // namespace bitmill::server::responses
