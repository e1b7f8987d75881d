// Reads the requests that run a model.
#include <fmt/core.h>

#include <cmath>
#include <map>
#include <numeric>

#include "server/dialects/json_text.h"
#include "server/dialects/ollama.h"
#include "session/conversation_json.h"

namespace bitmill::server::ollama {
namespace {

constexpr int32_t kUsualWindow = 64;  // Ollama's, for which its clients have tuned `repeat_penalty`

void read_options(const JsonField& field, const GenerationConfig& config, Query& query) {
  JsonFields fields(field);
  if (fields["repeat_penalty"]) query.penalty_window = config.penalty_last_n.value_or(kUsualWindow);
  read_sampling(fields, query);
  GenerateOptions& options = query.options;
  options.stop = read_stops(fields["stop"]);
  if (const JsonField most = fields["num_predict"]; most.json() != "-2") options.max_tokens = read_max_tokens(most);
  // These say how to load a model, which the server's own options decide.
  fields.ignore({"num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "num_keep", "numa", "low_vram", "f16_kv",
                 "logits_all", "vocab_only", "use_mmap", "use_mlock", "embedding_only", "penalize_newline"});
  fields.refuse_unread();
}

/// All but the input.
Query read_query(RequestBody& body, const Target& target) {
  Query query = query_for(body, target);
  read_options(body["options"], target.session.text().generation(), query);
  if (const JsonField format = body["format"]; format.is_object()) {
    query.options.json_schema = read_schema(format);
  } else if (!format.is_empty()) {
    format.allow_only({R"("json")"}, "unless it is a schema");
    query.options.json_schema = kAnyJsonObject;
  }
  body["logprobs"].allow_only({"false"}, "/v1/chat/completions has the logprobs");
  body.ignore({"model", "stream", "think", "keep_alive", "top_logprobs", "truncate", "shift"});
  return query;
}

std::string read_effort(const JsonField& think) {
  if (!think || think.is_text()) return think.text_or_empty();
  return think.boolean(false) ? "medium" : "none";
}

/// Most of its clients send no ids. A result then answers the first open call of its tool's name, or of any.
void pair_results(std::vector<Message>& messages) {
  int64_t calls = 0;
  std::multimap<std::string, std::string> ids_by_name;
  std::vector<std::string> ids;
  size_t results = 0;
  for (Message& message : messages) {
    if (!message.tool_calls.empty()) {
      ids_by_name.clear();
      results = ids.size();
    }
    for (ToolCall& call : message.tool_calls) {
      if (call.id.empty()) call.id = fmt::format("call{:05x}", calls++);
      ids_by_name.emplace(call.name, ids.emplace_back(call.id));
    }
    if (message.role != "tool" || results++ >= ids.size() || !message.tool_call_id.empty()) continue;
    const auto named = ids_by_name.lower_bound(message.name);
    const bool by_name = named != ids_by_name.end() && named->first == message.name;
    message.tool_call_id = by_name ? ids_by_name.extract(named).mapped() : ids[results - 1];
  }
}

Work generate(RequestBody& body, const Query& query, bool chat, const Target& target) {
  Generating work{.stream = body["stream"].boolean(true), .writer = make_writer(chat, target)};
  body.refuse_unread();
  add_choices(work, query, body[chat ? "messages" : "prompt"], target);
  return work;
}

std::vector<float> unit_length(std::vector<float> vector) {
  const double length = std::sqrt(std::inner_product(vector.begin(), vector.end(), vector.begin(), 0.0));
  for (float& value : vector) value = length > 0 ? static_cast<float>(value / length) : 0;
  return vector;
}

}  // namespace

Work read_chat(RequestBody& body, const Target& target) {
  if (body["messages"].is_empty()) return loaded_json(/*chat=*/true, target);
  require_chat(target);
  Query query = read_query(body, target);
  Conversation conversation{.messages = read_messages(body["messages"]),
                            .tools = read_tools(body["tools"]),
                            .reasoning_effort = read_effort(body["think"])};
  pair_results(conversation.messages);
  query.input = std::move(conversation);
  return generate(body, query, /*chat=*/true, target);
}

Work read_generate(RequestBody& body, const Target& target) {
  const std::string prompt = body["prompt"].text_or_empty();
  const std::string suffix = body["suffix"].text_or_empty();
  if (prompt.empty() && suffix.empty() && body["images"].is_empty()) return loaded_json(/*chat=*/false, target);
  Query query = read_query(body, target);
  for (const char* key : {"template", "context"}) {
    if (!body[key].is_empty()) body[key].refuse("is not supported");
  }
  Conversation conversation{.messages = {{"user", prompt}}, .reasoning_effort = read_effort(body["think"])};
  read_image_list(body["images"], conversation.messages[0]);
  if (const JsonField system = body["system"]; !system.is_empty()) {
    conversation.messages.insert(conversation.messages.begin(), {"system", system.text()});
  }
  const bool raw = body["raw"].boolean(false);
  if (!suffix.empty()) {
    query.input = Gap{prompt, suffix};
  } else if (raw || (conversation.messages.size() == 1 && !target.session.text().has_chat())) {
    query.input = prompt;
  } else {
    query.input = std::move(conversation);
  }
  if (!body["images"].is_empty() && !std::holds_alternative<Conversation>(query.input)) {
    body["images"].refuse("need the chat template, so they exclude `raw` and `suffix`");
  }
  return generate(body, query, /*chat=*/false, target);
}

Work read_embed(RequestBody& body, const Target& target) {
  const JsonField inputs = body["input"];
  const int64_t keep = body["truncate"].boolean(false) ? target.session.context() : INT64_MAX;
  const int64_t dimensions = read_dimensions(body["dimensions"], target);
  body.ignore({"model", "options", "keep_alive"});
  body.refuse_unread();
  const auto respond = [model = json_string(target.model)](const Vectors& vectors, int64_t tokens) {
    std::string all;
    for (const std::vector<float>& vector : vectors) append_item(all, floats_json(unit_length(vector)));
    return fmt::format(R"({{"model":{},"embeddings":[{}],"prompt_eval_count":{}}})", model, all, tokens);
  };
  if (inputs.is_empty()) return respond({}, 0);
  Embedding work = read_embedding_inputs(inputs, keep, target);
  work.dimensions = dimensions;
  work.respond = [respond, tokens = work.tokens](const Vectors& vectors) { return respond(vectors, tokens); };
  return work;
}

Work read_one_embedding(RequestBody& body, const Target& target) {
  const JsonField prompt = body["prompt"];
  body.ignore({"model", "options", "keep_alive"});
  body.refuse_unread();
  if (prompt.text_or_empty().empty()) return R"({"embedding":[]})";
  Embedding work = read_embedding_inputs(prompt, INT64_MAX, target);
  work.respond = [](const Vectors& vectors) { return R"({"embedding":)" + floats_json(vectors[0]) + "}"; };
  return work;
}

}  // namespace bitmill::server::ollama
