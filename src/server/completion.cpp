#include "server/completion.h"

#include <fmt/core.h>

#include <ctime>
#include <random>

#include "server/json_text.h"

namespace bitmill::server {
namespace {

std::string random_id() {
  thread_local std::mt19937_64 random = [] {
    std::random_device source;
    std::seed_seq seed{source(), source(), source(), source()};
    return std::mt19937_64(seed);
  }();
  return fmt::format("{:016x}{:08x}", random(), random() >> 32U);
}

}  // namespace

std::string event(std::string_view data) { return fmt::format("data: {}\n\n", data); }

Completion::Completion(const ServedModel& model, OutputOptions options, size_t choices) : options_(std::move(options)) {
  const char* object = !options_.chat ? "text_completion" : streams() ? "chat.completion.chunk" : "chat.completion";
  head_ = fmt::format(R"("id":"{}cmpl-{}","object":"{}","created":{},"model":{})", options_.chat ? "chat" : "",
                      random_id(), object, std::time(nullptr), json_string(model.name));
  for (size_t i = 0; i < choices; ++i) {
    std::string echo = options_.echoes.empty() ? "" : options_.echoes[i / options_.choices_per_prompt];
    choices_.push_back({Choice(model.tokenizer, options_, std::move(echo))});
  }
}

std::string Completion::push(size_t choice, const Drawn& drawn) {
  Progress& progress = choices_[choice];
  if (progress.tokens == 0 && choice % options_.choices_per_prompt == 0) cached_tokens_ += drawn.cached_tokens;
  ++progress.tokens;
  ++completion_tokens_;
  progress.choice.push(drawn);
  return streams() ? event(envelope(choice_json(choice), options_.continuous_usage)) : "";
}

std::string Completion::finish() {
  if (streams()) return (options_.final_usage ? event(envelope("", true)) : "") + event("[DONE]");
  std::string all;
  for (size_t i = 0; i < choices_.size(); ++i) append_item(all, choice_json(i));
  return envelope(all, true);
}

std::string Completion::choice_json(size_t index) {
  Progress& progress = choices_[index];
  const ChoiceOutput output = progress.choice.take();
  const char* key = !options_.chat ? "text" : streams() ? "delta" : "message";
  return fmt::format(R"({{"index":{},"{}":{},"logprobs":{},"finish_reason":{}}})", index, key,
                     options_.chat ? message_json(progress, output.reply) : json_string(output.reply.content),
                     options_.logprobs ? output.logprobs.json(options_.chat) : "null",
                     finished(index) ? json_string(progress.choice.finish_reason()) : "null");
}

std::string Completion::message_json(Progress& progress, const Reply& reply) const {
  const bool opens = !streams() || progress.tokens == 1;
  std::string fields = opens ? R"("role":"assistant")" : "";
  if (!reply.content.empty() || opens) {
    const bool only_calls = reply.content.empty() && !reply.calls.empty();
    append_item(fields, R"("content":)" + (only_calls ? "null" : json_string(reply.content)));
  }
  if (!reply.reasoning.empty()) append_item(fields, R"("reasoning_content":)" + json_string(reply.reasoning));
  std::string calls;
  for (const ToolCall& call : reply.calls) {
    append_item(calls, fmt::format(R"({{{}"id":"call_{}","type":"function","function":{{"name":{},"arguments":{}}}}})",
                                   streams() ? fmt::format(R"("index":{},)", progress.calls++) : "", random_id(),
                                   json_string(call.name), json_string(call.arguments)));
  }
  if (!calls.empty()) append_item(fields, R"("tool_calls":[)" + calls + "]");
  return "{" + fields + "}";
}

std::string Completion::envelope(std::string_view choices, bool with_usage) const {
  std::string usage = options_.final_usage ? R"(,"usage":null)" : "";
  if (with_usage) {
    usage = fmt::format(R"(,"usage":{{"prompt_tokens":{},"completion_tokens":{},"total_tokens":{},)"
                        R"("prompt_tokens_details":{{"cached_tokens":{}}}}})",
                        prompt_tokens(), completion_tokens_, prompt_tokens() + completion_tokens_, cached_tokens_);
  }
  return fmt::format(R"({{{},"choices":[{}]{}}})", head_, choices, usage);
}

}  // namespace bitmill::server
