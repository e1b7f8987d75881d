#include "session/session.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "session/constraint.h"
#include "session/speech/transcriber.h"

namespace bitmill {

void Session::load(const ModelOptions& options, const Capacity& capacity) {
  if (!options.chat_template.empty()) text_.chat().require_useful();
  if (model_.network().pooling && model_.adapters().size() > 1) {
    fail(ErrorKind::unsupported, "an encoder can have only one adapter");
  }
  if (model_.network().audio && !model_.adapters().empty()) {
    fail(ErrorKind::unsupported, "Whisper takes no adapter; merge it into the weights");
  }
  model_.load(options, capacity);
  if (model_.network().audio) {
    transcriber_ = model_.make_transcriber(text_, capacity.slots);
    return;
  }
  if (model_.network().pooling) {
    encoder_ = model_.make_encoder(options.context);
    return;
  }
  const Buffer room = options.expect_images ? sight_.tower().keep_room() : Buffer();
  engine_ = model_.make_engine(options.context, capacity.slots, capacity.cache_tokens);
  if (!options.on_note) return;
  const int64_t trained = model_.network().context;
  if (context() > trained) {
    options.on_note(fmt::format("the model was trained for {} tokens, and may write badly beyond them", trained));
  } else if (options.context == 0 && context() < trained) {
    options.on_note(fmt::format("memory allows a context of {} of the model's {} tokens", context(), trained));
  }
  for (const auto& setting : text_.generation().unapplied) {
    options.on_note(fmt::format("the checkpoint asks for `{}`, which is not implemented", setting.name));
  }
}

void Session::warm_up() {
  if (transcriber_) {
    transcriber_->warm_up();
  } else if (encoder_) {
    encoder_->embed(std::array{EncoderInput{{0}}});
  } else {
    engine_->limit_vocabulary(vocab());
    engine_->warm_up();
  }
}

int64_t Session::context() const {
  return engine_ ? engine_->context() : encoder_ ? encoder_->context() : model_.network().context;
}

int64_t Session::slots() const { return engine_ ? engine_->slots() : transcriber_ ? transcriber_->slots() : 1; }

int32_t Session::vocab() const { return std::min<int64_t>(text_.tokenizer().vocab_size(), model_.network().vocab); }

std::string Session::summary() const {
  const std::string batch =
      !engine_ ? "" : fmt::format(", {} at once, {} tokens of cache", slots(), engine_->cache_tokens());
  return fmt::format("on {}, sequences of {} tokens{}", model_.device().name(), context(), batch);
}

Engine& Session::engine() const {
  model_.network().require(Output::logits);
  return *engine_;
}

Encoder& Session::encoder() const {
  if (!encoder_) model_.network().require(Output::embedding);
  return *encoder_;
}

Transcriber& Session::transcriber() const {
  model_.network().require(Output::speech);
  model_.require_intact();
  return *transcriber_;
}

Prompt Session::prompt(const Query& query) const {
  if (const auto* tokens = std::get_if<std::vector<int32_t>>(&query.input)) return {*tokens};
  if (const auto* plain = std::get_if<std::string>(&query.input)) return {text_.encode(*plain)};
  if (const auto* gap = std::get_if<Gap>(&query.input)) return fill_in_prompt(*gap, text_);
  return sight_.prompt(std::get<Conversation>(query.input), text_);
}

void Choices::constrain() {
  if (!grammar) return;
  const Grammar compiled = std::exchange(grammar, {})();
  for (Request& request : requests) request.constraint = compiled.start();
}

Choices Session::prepare(const Query& query) const {
  model_.require_intact();
  const Engine& checker = engine();
  Prompt prompt = this->prompt(query);
  if (std::ssize(prompt.tokens) > query.keep_last) {
    if (!prompt.image_rows.empty()) fail(ErrorKind::invalid_argument, "a prompt with images cannot be truncated");
    prompt.tokens.erase(prompt.tokens.begin(), prompt.tokens.end() - query.keep_last);
    prompt.stable_tokens.reset();
  }
  const int64_t length = std::ssize(prompt.tokens);
  if (length >= context()) {
    // Clients look for several of these phrases, to know that they must shorten the conversation.
    throw ContextOverflow(fmt::format(
        "the prompt has {0} tokens, but the context holds {1}: the prompt is too long, and with an answer it "
        "exceeds the context window, as the maximum context length is {1} tokens",
        length, context()));
  }
  Request request = make_request(query, text_, vocab(), length);
  request.prompt = std::move(prompt.tokens);
  request.stable_tokens = prompt.stable_tokens;
  request.adapter = choose_adapter(model_.adapters(), query.options.lora);
  if (const auto* chat = std::get_if<Conversation>(&query.input))
    request.embeddings = sight_.spans(*chat, prompt, query.cache_scope);
  checker.check(request);

  prompt.format.stops = choose_stops(query, text_);
  Choices choices{.grammar = grammar_of(query, prompt, text_, request.end_tokens)};
  const DecodeOptions decoding{query.show_control, /*starts_text=*/!prompt.format.raw && !prompt.format.continues};
  const auto setup = std::make_shared<AnswerSetup>(
      AnswerSetup{text_.tokenizer(), std::move(prompt.format), decoding, length, query.logprobs.has_value()});
  if (query.echo) {
    const auto* plain = std::get_if<std::string>(&query.input);
    const bool as_given = plain != nullptr && length < query.keep_last;
    setup->echo = {as_given ? *plain : text_.tokenizer().decode(request.prompt), request.prompt[0],
                   query.options.max_tokens == 0};
  }
  for (int64_t i = 0; i < query.choices; ++i, ++request.sampling.seed) {
    choices.requests.push_back(request);
    choices.answers.emplace_back(setup);
  }
  return choices;
}

}  // namespace bitmill
