// The public model: a session whose callers take turns.
#include "bitmill/model.h"

#include <mutex>

#include "base/error.h"
#include "session/conversation_json.h"
#include "session/session.h"

namespace bitmill {

struct Model::Impl {
  Impl(std::string_view model, const ModelOptions& options) : session(model, options) { session.load(options, {}); }

  Generation run(Query query, const ReplyCallback& on_reply) {
    const std::scoped_lock lock(turn);
    Engine& engine = session.engine();
    engine.limit_vocabulary(session.vocab());
    const bool only_check = query.options.max_tokens == 0;
    if (only_check) query.options.max_tokens = 1;
    Choices choices = session.prepare(query);
    Request& request = choices.requests[0];
    Answer& answer = choices.answers[0];
    Generation result{.cached_tokens = engine.cached_tokens(request.prompt),
                      .prompt_tokens = std::ssize(request.prompt)};
    if (only_check) return result;

    const EngineStats before = engine.stats();
    const RequestId id = engine.submit(std::move(request));
    const std::shared_ptr<void> cancel_at_exit(nullptr, [&](void*) { engine.cancel(id); });
    for (bool wanted = true; wanted && !answer.stop();) {
      for (const Drawn& drawn : engine.step()) {
        if (answer.stop()) break;
        answer.push(drawn);
        result.tokens.push_back(drawn.token);
      }
      const Reply part = answer.take();
      result.text += part.content;
      result.reasoning += part.reasoning;
      result.tool_calls.insert(result.tool_calls.end(), part.calls.begin(), part.calls.end());
      wanted = !on_reply || on_reply(part);
    }
    result.stop = answer.stop().value_or(StopReason::cancelled);
    result.prompt_seconds = answer.usage().prompt_seconds;
    result.decode_seconds = answer.usage().decode_seconds;
    result.drafted_tokens = engine.stats().drafted_tokens - before.drafted_tokens;
    result.accepted_tokens = engine.stats().accepted_tokens - before.accepted_tokens;
    return result;
  }

  Session session;
  std::mutex turn;
};

Conversation conversation_from_json(std::string_view request) {
  RequestBody body(request);
  return read_conversation(body);
}

std::string to_json(const Message& message) { return message_json(message); }

Model::Model(std::string_view model, const ModelOptions& options) : impl_(std::make_unique<Impl>(model, options)) {}
Model::~Model() = default;
Model::Model(Model&&) noexcept = default;
Model& Model::operator=(Model&&) noexcept = default;

std::string Model::device() const { return impl_->session.model().device().name(); }

int64_t Model::context() const { return impl_->session.context(); }

int64_t Model::vocab_size() const { return impl_->session.model().network().vocab; }

std::vector<int32_t> Model::tokenize(std::string_view text, bool special) const {
  return impl_->session.text().encode(text, {.add_special = special, .parse_special = special});
}

std::string Model::detokenize(std::span<const int32_t> tokens) const {
  return impl_->session.text().tokenizer().decode(tokens);
}

bool Model::has_chat_template() const { return impl_->session.text().has_chat(); }

std::vector<int32_t> Model::chat_prompt(std::span<const Message> messages) const {
  return chat_prompt(Conversation{{messages.begin(), messages.end()}});
}

std::vector<int32_t> Model::chat_prompt(const Conversation& conversation) const {
  return impl_->session.text().prompt(conversation).tokens;
}

Generation Model::chat(const Conversation& conversation, const GenerateOptions& options,
                       const ReplyCallback& on_reply) {
  return impl_->run({conversation, options}, on_reply);
}

Generation Model::generate(std::span<const int32_t> prompt, const GenerateOptions& options,
                           const TextCallback& on_text) {
  return impl_->run({std::vector(prompt.begin(), prompt.end()), options},
                    [&](const Reply& part) { return !on_text || on_text(part.content); });
}

void Model::logits(std::span<const int32_t> tokens, const LogitsCallback& on_logits, int64_t chunk) {
  if (!on_logits) fail(ErrorKind::invalid_argument, "logits: the callback is empty");
  const std::scoped_lock lock(impl_->turn);
  impl_->session.engine().score(tokens, chunk == 0 ? INT64_MAX : chunk, on_logits);
}

std::vector<std::vector<float>> Model::embed(std::span<const std::string> texts) {
  Encoder& encoder = impl_->session.encoder();
  std::vector<std::vector<int32_t>> sequences;
  for (const std::string& text : texts) sequences.push_back(impl_->session.embedding_input(text));
  const std::scoped_lock lock(impl_->turn);
  return encoder.embed(sequences);
}

}  // namespace bitmill
