// Writes completions and chat completions, errors, and the list of models.
#include <fmt/core.h>

#include <ctime>

#include "server/dialects/json_text.h"
#include "server/dialects/logprobs.h"
#include "server/dialects/openai.h"

namespace bitmill::server::openai {
namespace {

const std::time_t started = std::time(nullptr);

std::string model_json(const ModelCard& model) {
  return fmt::format(R"({{"id":{},"object":"model","created":{},"owned_by":"bitmill","max_model_len":{}}})",
                     json_string(model.name), started, model.context);
}

std::string_view finish_json(const Answer& answer) {
  if (!answer.stop()) return "null";
  if (answer.stop() == StopReason::tool_calls) return R"("tool_calls")";
  return is_cut_off(answer) ? R"("length")" : R"("stop")";
}

/// A stream gets an event for each token, even one with no text, so that clients can time tokens, and a proxy sees
/// life while a tool call is held back.
class CompletionWriter final : public Writer {
 public:
  CompletionWriter(CompletionShape shape, bool stream, const Target& target)
      : shape_(shape), stream_(stream), tokenizer_(target.session.text().tokenizer()) {
    const char* object = !shape_.chat ? "text_completion" : stream ? "chat.completion.chunk" : "chat.completion";
    head_ = fmt::format(R"({{"id":"{}cmpl-{}","object":"{}","created":{},"model":{},"choices":[)",
                        shape_.chat ? "chat" : "", random_id(), object, std::time(nullptr), json_string(target.model));
  }

  std::string update(std::span<Answer> answers, size_t choice) override {
    Pieces pieces(head_);
    add_choice(pieces, answers, choice);
    return event(pieces.take() + tail(answers, shape_.continuous_usage));
  }

  std::string end(std::span<Answer> answers) override {
    return (shape_.final_usage ? event(head_ + tail(answers, true)) : "") + event("[DONE]");
  }

  std::string failure(const ApiError& error) override { return event(error_json(error)); }

  Pieces whole(std::span<Answer> answers) override {
    Pieces pieces(head_);
    for (size_t i = 0; i < answers.size(); ++i) {
      if (i > 0) pieces.add(",");
      add_choice(pieces, answers, i);
    }
    pieces.add(tail(answers, true));
    return pieces;
  }

 private:
  struct Progress {
    bool begun = false;
    int64_t calls = 0;
  };

  void add_choice(Pieces& pieces, std::span<Answer> answers, size_t index) {
    progress_.resize(answers.size());
    const Reply reply = answers[index].take();
    const bool begins = !std::exchange(progress_[index].begun, true);
    const char* key = !shape_.chat ? "text" : stream_ ? "delta" : "message";
    pieces.add(
        fmt::format(R"({{"index":{},"{}":{},"logprobs":)", index, key,
                    shape_.chat ? message_json(reply, begins, progress_[index].calls) : json_string(reply.content)));
    shape_.logprobs ? add_logprobs(pieces, answers[index].take_logprobs(), tokenizer_, shape_.chat)
                    : pieces.add("null");
    pieces.add(fmt::format(R"(,"finish_reason":{}}})", finish_json(answers[index])));
  }

  std::string message_json(const Reply& reply, bool begins, int64_t& calls_so_far) const {
    std::string fields = begins ? R"("role":"assistant")" : "";
    if (!reply.content.empty() || begins) {
      const bool only_calls = reply.content.empty() && !reply.calls.empty();
      append_item(fields, R"("content":)" + (only_calls ? "null" : json_string(reply.content)));
    }
    if (!reply.reasoning.empty()) append_item(fields, R"("reasoning_content":)" + json_string(reply.reasoning));
    std::string calls;
    for (const ToolCall& call : reply.calls) {
      append_item(calls, fmt::format(R"({{{}"id":"{}","type":"function","function":{{"name":{},"arguments":{}}}}})",
                                     stream_ ? fmt::format(R"("index":{},)", calls_so_far++) : "", call.id,
                                     json_string(call.name), json_string(call.arguments)));
    }
    if (!calls.empty()) append_item(fields, R"("tool_calls":[)" + calls + "]");
    return "{" + fields + "}";
  }

  [[nodiscard]] std::string tail(std::span<const Answer> answers, bool with_usage) const {
    if (!with_usage) return shape_.final_usage ? R"(],"usage":null})" : "]}";
    Usage sum;
    for (size_t i = 0; i < answers.size(); ++i) {
      sum.generated_tokens += answers[i].usage().generated_tokens;
      sum.reasoning_tokens += answers[i].usage().reasoning_tokens;
      if (i % shape_.choices_per_prompt != 0) continue;
      sum.prompt_tokens += answers[i].usage().prompt_tokens;
      sum.cached_tokens += answers[i].usage().cached_tokens;
    }
    return fmt::format(R"(],"usage":{{"prompt_tokens":{},"completion_tokens":{},"total_tokens":{},)"
                       R"("prompt_tokens_details":{{"cached_tokens":{}}},)"
                       R"("completion_tokens_details":{{"reasoning_tokens":{}}}}}}})",
                       sum.prompt_tokens, sum.generated_tokens, sum.prompt_tokens + sum.generated_tokens,
                       sum.cached_tokens, sum.reasoning_tokens);
  }

  CompletionShape shape_;
  bool stream_;
  Tokenizer tokenizer_;
  std::string head_;  // what every event repeats
  std::vector<Progress> progress_;
};

}  // namespace

std::unique_ptr<Writer> make_completion_writer(CompletionShape shape, bool stream, const Target& target) {
  return std::make_unique<CompletionWriter>(shape, stream, target);
}

std::string error_json(const ApiError& error) {
  const auto or_null = [](const std::string& text) { return text.empty() ? "null" : json_string(text); };
  const char* type = error.status >= 500   ? "server_error"
                     : error.status == 429 ? "rate_limit_error"
                                           : "invalid_request_error";
  return fmt::format(R"({{"error":{{"message":{},"type":"{}","param":{},"code":{}}}}})", json_string(error.message),
                     type, or_null(error.param), or_null(error.code));
}

std::string list_models(const std::vector<ModelCard>& models, std::string_view /*name*/) {
  std::string all;
  for (const ModelCard& model : models) append_item(all, model_json(model));
  return fmt::format(R"({{"object":"list","data":[{}]}})", all);
}

std::string show_model(const std::vector<ModelCard>& models, std::string_view name) {
  return model_json(models[find_model(models, name)]);
}

}  // namespace bitmill::server::openai
