// The public model: a session whose callers take turns.
#include "bitmill/model.h"

#include <algorithm>
#include <mutex>
#include <tuple>

#include "api/own_process.h"
#include "api/turns.h"
#include "base/error.h"
#include "base/parallel.h"
#include "session/conversation_json.h"
#include "session/retrieval.h"
#include "session/session.h"
#include "session/speech/formats.h"
#include "session/speech/transcriber.h"

namespace bitmill {
namespace {

bool is_on_host(std::string_view device) { return device.starts_with("cpu") || device == "ref"; }

}  // namespace

struct Model::Impl {
  using OwnedSession = std::unique_ptr<Session, detail::DeleteInOwnProcess>;
  static constexpr int64_t kSoundsAtOnce = 4;

  Impl(std::string_view model, const ModelOptions& options)
      : owned(open(model, options)), threads(options.threads > 0 ? options.threads : usable_cores()) {}

  static OwnedSession open(std::string_view model, const ModelOptions& options) {
    if (options.context < 0) {
      fail(ErrorKind::invalid_argument, "the context is {} tokens, and must not be negative", options.context);
    }
    OwnedSession opened(new Session(model, options));
    opened->load(options, {.slots = opened->model().network().audio ? kSoundsAtOnce : 1});
    try {
      std::ignore = opened->text().tokenizer();  // it loads on a thread, for which a child of fork would wait forever
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the calls that need it meet the error again
    }
    return opened;
  }

  Generation run(Query query, const ReplyCallback& on_reply) {
    const std::scoped_lock lock(turn);
    Engine& engine = session.engine();
    engine.limit_vocabulary(session.vocab());
    const bool only_check = query.options.max_tokens == 0;
    if (only_check) query.options.max_tokens = 1;
    Choices choices = session.prepare(query);
    choices.constrain();
    Request& request = choices.requests[0];
    Answer& answer = choices.answers[0];
    Generation result{.cached_tokens = engine.cached_tokens(request), .prompt_tokens = std::ssize(request.prompt)};
    if (only_check) return result;

    const EngineStats before = engine.stats();
    const RequestId id = engine.submit(std::move(request));
    const std::shared_ptr<void> cancel_at_exit(nullptr, [&](void*) { engine.cancel(id); });
    for (bool wanted = true; wanted && !answer.stop();) {
      for (const Drawn& drawn : engine.step()) {
        if (answer.stop()) break;
        answer.push(drawn);
        result.cached_tokens = drawn.cached_tokens;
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

  Transcription hear(const std::shared_ptr<SpeechJob>& job, const TranscribeOptions& options) {
    for (bool done = false; !done;) {
      std::unique_lock lock(turn);
      done = session.transcriber().advance(job);
      const double seconds = job->hearing.seconds_done();
      lock.unlock();
      if (options.on_progress) options.on_progress(seconds, job->hearing.sound().seconds());
    }
    return job->hearing.result();
  }

  /// A GPU would wait for one thread's tokenizing.
  std::vector<std::vector<float>> encode(std::span<const std::string> texts,
                                         const std::function<EncoderInput(std::string_view)>& prepare,
                                         int64_t dimensions = 0) {
    constexpr int64_t kTextsPerThread = 64;
    std::vector<EncoderInput> inputs(texts.size());
    parallel_for(
        std::ssize(texts), [&](int64_t i) { inputs[i] = prepare(texts[i]); },
        static_cast<int>(std::clamp<int64_t>(std::ssize(texts) / kTextsPerThread, 1, threads)));
    const std::scoped_lock lock(turn);
    return session.encoder().embed(inputs, dimensions);
  }

  OwnedSession owned;
  Session& session = *owned;
  int threads;
  detail::Turns turn{/*survives_fork=*/is_on_host(session.model().device().name())};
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
  return impl_->session.prompt({conversation}).tokens;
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

std::vector<std::vector<float>> Model::embed(std::span<const std::string> texts, const EmbedOptions& options) {
  const Session& session = impl_->session;
  if (const int64_t width = embedding_width(session); options.dimensions < 0 || options.dimensions > width) {
    fail(ErrorKind::invalid_argument, "cannot keep {} dimensions: the model's vectors have {}", options.dimensions,
         width);
  }
  const int64_t keep = options.truncate ? usual_truncation(session) : kKeepAll;
  return impl_->encode(
      texts, [&](std::string_view text) { return embedding_input(session, text, keep); }, options.dimensions);
}

std::vector<std::vector<float>> Model::embed_images(std::span<const std::string> files) {
  impl_->session.model().network().require(Output::embedding);
  const std::scoped_lock lock(impl_->turn);
  return impl_->session.sight().embed(files);
}

Transcription Model::transcribe(std::string_view file, const TranscribeOptions& options) {
  const Transcriber& transcriber = impl_->session.transcriber();
  AudioFile audio(file, "the audio file");
  return impl_->hear(transcriber.prepare(audio, options), options);
}

Transcription Model::transcribe(std::span<const float> samples, int64_t rate, const TranscribeOptions& options) {
  return impl_->hear(impl_->session.transcriber().prepare(samples, rate, options), options);
}

std::string format_transcription(const Transcription& transcription, std::string_view format) {
  return transcription_file(transcription, format);
}

std::vector<float> Model::rerank(std::string_view query, std::span<const std::string> documents,
                                 const RerankOptions& options) {
  impl_->session.model().network().require(Output::score);
  const RerankQuery pairs(impl_->session, query, options.truncate ? usual_truncation(impl_->session) : kKeepAll);
  std::vector<float> scores;
  for (const auto& row : impl_->encode(documents, [&](std::string_view text) { return pairs.with(text); }))
    scores.push_back(row[0]);
  return scores;
}

}  // namespace bitmill
