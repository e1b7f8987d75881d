// The public model: a tokenizer and a chat template around an engine with one slot.
#include "bitmill/model.h"

#include <chrono>
#include <future>
#include <mutex>

#include "api/loaded_model.h"
#include "base/error.h"
#include "text/chat.h"
#include "text/tokenizer.h"

namespace bitmill {
namespace {

using Clock = std::chrono::steady_clock;

StopReason stop_reason(Finish finish) {
  if (finish == Finish::end_token) return StopReason::end_token;
  return finish == Finish::context_full ? StopReason::context_full : StopReason::max_tokens;
}

double seconds(Clock::duration span) { return std::chrono::duration<double>(span).count(); }

/// Ends a request, however its scope is left.
class RequestScope {
 public:
  RequestScope(Engine& engine, RequestId request) : engine_(&engine), request_(request) {}
  ~RequestScope() { engine_->cancel(request_); }
  RequestScope(const RequestScope&) = delete;
  RequestScope& operator=(const RequestScope&) = delete;

 private:
  Engine* engine_;
  RequestId request_;
};

}  // namespace

struct Model::Impl {
  Impl(std::string_view model, const ModelOptions& options) : loaded(model, options) {
    const Checkpoint* files = &loaded.checkpoint();
    // A large tokenizer takes a good part of the time that the weights do, so the two load side by side.
    tokenizer = std::async(std::launch::async, [files] { return Tokenizer(*files); });
    chat = std::async(std::launch::deferred, [files, source = options.chat_template] {
      return source.empty() ? ChatTemplate(*files) : ChatTemplate(*files, source);
    });
    recommended = std::async(std::launch::deferred, [files] { return recommended_sampling(*files); });
    template_given = !options.chat_template.empty();
    loaded.load(options);
    if (loaded.network().pooling) {
      encoder = loaded.make_encoder(options.context);
      return;
    }
    engine = loaded.make_engine(options.context, 1);
    note_context(*engine, loaded.network(), options);
  }

  [[nodiscard]] Engine& decoder() const {
    if (!engine) fail(ErrorKind::unsupported, "the model is an encoder, which can only embed");
    return *engine;
  }

  LoadedModel loaded;
  // Each holds its result, or the error that a call which needs it throws.
  std::shared_future<Tokenizer> tokenizer;
  std::shared_future<ChatTemplate> chat;
  std::shared_future<std::optional<Sampling>> recommended;
  bool template_given = false;
  std::mutex turn;  // for whichever of these two the model has
  std::unique_ptr<Engine> engine;
  std::unique_ptr<Encoder> encoder;
};

Model::Model(std::string_view model, const ModelOptions& options) : impl_(std::make_unique<Impl>(model, options)) {}
Model::~Model() = default;
Model::Model(Model&&) noexcept = default;
Model& Model::operator=(Model&&) noexcept = default;

std::string Model::device() const { return impl_->loaded.device().name(); }

int64_t Model::context() const { return impl_->engine ? impl_->engine->context() : impl_->encoder->context(); }

int64_t Model::vocab_size() const { return impl_->loaded.network().vocab; }

std::vector<int32_t> Model::tokenize(std::string_view text, bool special) const {
  return impl_->tokenizer.get().encode(text, {.add_special = special, .parse_special = special});
}

std::string Model::detokenize(std::span<const int32_t> tokens) const { return impl_->tokenizer.get().decode(tokens); }

bool Model::has_chat_template() const {
  return impl_->template_given || ChatTemplate::present_in(impl_->loaded.checkpoint());
}

std::vector<int32_t> Model::chat_prompt(std::span<const Message> messages) const {
  std::vector<ChatMessage> conversation;
  for (const Message& message : messages) conversation.push_back({message.role, message.content});
  return impl_->tokenizer.get().encode_prompt(impl_->chat.get().render(conversation));
}

Generation Model::generate(std::span<const int32_t> prompt, const GenerateOptions& options,
                           const TextCallback& on_text) {
  const Tokenizer& tokenizer = impl_->tokenizer.get();
  Request request{.prompt = {prompt.begin(), prompt.end()},
                  .max_tokens = options.max_tokens.value_or(INT64_MAX),
                  .sampling = choose_sampling(options, impl_->recommended.get())};
  if (!options.ignore_end_tokens) request.end_tokens = {tokenizer.end_tokens().begin(), tokenizer.end_tokens().end()};

  const std::scoped_lock lock(impl_->turn);
  Engine& engine = impl_->decoder();
  engine.limit_vocabulary(tokenizer.vocab_size());
  Generation result{.cached_tokens = engine.cached_tokens(prompt)};
  if (request.max_tokens == 0) {
    request.max_tokens = 1;
    engine.check(request);
    return result;
  }
  const EngineStats before = engine.stats();
  const auto start = Clock::now();
  auto first_token = start;
  const RequestScope scope(engine, engine.submit(std::move(request)));
  StreamDecoder decoder(tokenizer);
  while (engine.busy()) {
    std::string text;
    for (const Drawn& drawn : engine.step()) {
      if (result.tokens.empty()) first_token = Clock::now();
      result.tokens.push_back(drawn.token);
      if (drawn.finish != Finish::end_token) text += decoder.push(drawn.token);
      if (drawn.finish == Finish::not_yet) continue;
      text += decoder.finish();
      result.stop = stop_reason(drawn.finish);
    }
    result.text += text;
    if (on_text && !on_text(text) && engine.busy()) {
      result.stop = StopReason::cancelled;
      break;
    }
  }
  const auto end = Clock::now();
  if (result.tokens.empty()) first_token = end;
  result.prompt_seconds = seconds(first_token - start);
  result.decode_seconds = seconds(end - first_token);
  result.drafted_tokens = engine.stats().drafted_tokens - before.drafted_tokens;
  result.accepted_tokens = engine.stats().accepted_tokens - before.accepted_tokens;
  return result;
}

void Model::logits(std::span<const int32_t> tokens, const LogitsCallback& on_logits, int64_t chunk) {
  if (!on_logits) fail(ErrorKind::invalid_argument, "logits: the callback is empty");
  const std::scoped_lock lock(impl_->turn);
  impl_->decoder().score(tokens, chunk == 0 ? INT64_MAX : chunk, on_logits);
}

std::vector<std::vector<float>> Model::embed(std::span<const std::string> texts) {
  if (!impl_->encoder)
    fail(ErrorKind::unsupported, "the model generates text; only an encoder, such as BERT, can embed");
  std::vector<std::vector<int32_t>> sequences;
  for (const std::string& text : texts)
    sequences.push_back(impl_->tokenizer.get().encode(text, {.parse_special = false}));
  const std::scoped_lock lock(impl_->turn);
  return impl_->encoder->embed(sequences);
}

}  // namespace bitmill
