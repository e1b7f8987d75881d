// Models in C.
#include "bitmill/model.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <new>
#include <utility>

#include "api/c/boundary.h"
#include "session/speech/formats.h"

using namespace bitmill;
using c::create;
using c::guarded;
using c::read_options;
using c::required;

struct bitmill_model {
  Model value;
};

namespace {

static_assert(BITMILL_END_TOKEN == static_cast<int>(StopReason::end_token) &&
              BITMILL_MAX_TOKENS == static_cast<int>(StopReason::max_tokens) &&
              BITMILL_CONTEXT_FULL == static_cast<int>(StopReason::context_full) &&
              BITMILL_CANCELLED == static_cast<int>(StopReason::cancelled) &&
              BITMILL_STOP_STRING == static_cast<int>(StopReason::stop_string) &&
              BITMILL_TOOL_CALLS == static_cast<int>(StopReason::tool_calls));

const Model& cpp(const bitmill_model* model) { return required(model, "the model")->value; }
Model& cpp(bitmill_model* model) { return required(model, "the model")->value; }

/// An empty array may be NULL.
template <class T>
std::span<const T> array_of(const T* first, size_t count, const char* name) {
  return {count == 0 ? first : required(first, name), count};
}

std::vector<std::string> strings_of(const char* const* texts, size_t count) {
  std::vector<std::string> all;
  for (const char* text : array_of(texts, count, "the array of texts")) all.emplace_back(required(text, "a text"));
  return all;
}

/// An array that the caller frees with `bitmill_free`. It is NULL and empty unless `give` succeeds.
template <class T>
class Result {
 public:
  Result(T** array, size_t* count) : array_(required(array, "the place for the result")), count_(count) {
    *array_ = nullptr;
    if (count_ != nullptr) *count_ = 0;
  }

  /// A zero follows the values, which ends a string.
  void give(std::span<const T> values) const {
    *array_ = static_cast<T*>(std::calloc(values.size() + 1, sizeof(T)));
    if (*array_ == nullptr) throw std::bad_alloc();
    std::ranges::copy(values, *array_);
    if (count_ != nullptr) *count_ = values.size();
  }

 private:
  T** array_;
  size_t* count_;
};

Result<int32_t> token_result(int32_t** tokens, size_t* count) {
  const Result result(tokens, count);
  required(count, "the place for the count");
  return result;
}

ModelOptions cpp(const bitmill_model_options* given) {
  const auto o = read_options(given, BITMILL_MODEL_OPTIONS_INIT);
  if (!std::in_range<int>(o.threads)) fail(ErrorKind::invalid_argument, "{} threads cannot be used", o.threads);
  ModelOptions options{.threads = static_cast<int>(o.threads),
                       .context = o.context,
                       .deterministic = o.deterministic != 0,
                       .speculate = o.speculate,
                       .gpu_memory = o.gpu_memory};
  if (o.draft != nullptr) options.draft = o.draft;
  for (const char* const* lora = o.lora; lora != nullptr && *lora != nullptr; ++lora) options.lora.emplace_back(*lora);
  if (o.device != nullptr) options.device = o.device;
  if (o.kv_type != nullptr) options.kv_type = o.kv_type;
  if (o.quantize != nullptr) options.quantize = o.quantize;
  if (o.chat_template != nullptr) options.chat_template = o.chat_template;
  return options;
}

template <class To, class From>
std::optional<To> setting(From value) {
  return value == -1 ? std::nullopt : std::optional(static_cast<To>(value));
}

std::optional<float> penalty(double value) {
  return std::isnan(value) ? std::nullopt : std::optional(static_cast<float>(value));
}

GenerateOptions cpp(const bitmill_generate_options& o) {
  GenerateOptions options{.max_tokens = setting<int64_t>(o.max_tokens),
                          .temperature = setting<float>(o.temperature),
                          .top_k = setting<int>(o.top_k),
                          .top_p = setting<float>(o.top_p),
                          .min_p = setting<float>(o.min_p),
                          .seed = setting<uint64_t>(o.seed),
                          .ignore_end_tokens = o.ignore_end_tokens != 0,
                          .repetition_penalty = penalty(o.repetition_penalty),
                          .frequency_penalty = penalty(o.frequency_penalty),
                          .presence_penalty = penalty(o.presence_penalty),
                          .min_tokens = setting<int64_t>(o.min_tokens)};
  if (o.json_schema != nullptr) options.json_schema = o.json_schema;
  if (o.lora != nullptr) options.lora = o.lora;
  if (o.regex != nullptr) options.regex = o.regex;
  if (o.grammar != nullptr) options.grammar = o.grammar;
  for (const char* const* stop = o.stop; stop != nullptr && *stop != nullptr; ++stop) options.stop.emplace_back(*stop);
  return options;
}

bool goes_on(bitmill_text_callback callback, void* user, std::string_view text) {
  return callback == nullptr || callback(user, text.data(), text.size()) != 0;
}

}  // namespace

bitmill_status bitmill_model_open(const char* name, const bitmill_model_options* options, bitmill_model** model) {
  return create(model, [&] { return bitmill_model{Model(required(name, "the model's name"), cpp(options))}; });
}

void bitmill_model_free(bitmill_model* model) { delete model; }

int64_t bitmill_model_context(const bitmill_model* model) { return model == nullptr ? 0 : model->value.context(); }

int64_t bitmill_model_vocab_size(const bitmill_model* model) {
  return model == nullptr ? 0 : model->value.vocab_size();
}

bitmill_status bitmill_tokenize(const bitmill_model* model, const char* text, size_t bytes, int32_t special,
                                int32_t** tokens, size_t* count) {
  return guarded([&] {
    const Result result = token_result(tokens, count);
    result.give(cpp(model).tokenize({array_of(text, bytes, "the text").data(), bytes}, special != 0));
  });
}

bitmill_status bitmill_chat_prompt(const bitmill_model* model, const bitmill_message* messages, size_t message_count,
                                   int32_t** tokens, size_t* count) {
  return guarded([&] {
    const Result result = token_result(tokens, count);
    std::vector<Message> conversation;
    for (const bitmill_message& message : array_of(messages, message_count, "the array of messages")) {
      conversation.push_back({required(message.role, "a message's role"), required(message.content, "its content")});
    }
    result.give(cpp(model).chat_prompt(conversation));
  });
}

bitmill_status bitmill_detokenize(const bitmill_model* model, const int32_t* tokens, size_t count, char** text,
                                  size_t* bytes) {
  return guarded([&] {
    const Result result(text, bytes);
    result.give(cpp(model).detokenize(array_of(tokens, count, "the array of tokens")));
  });
}

bitmill_status bitmill_generate(bitmill_model* model, const int32_t* prompt, size_t prompt_count,
                                const bitmill_generate_options* options, int32_t** tokens, size_t* count,
                                int32_t* stop) {
  return guarded([&] {
    const bool wants_tokens = tokens != nullptr || count != nullptr;
    if (wants_tokens) token_result(tokens, count);  // clears them
    const auto o = read_options(options, BITMILL_GENERATE_OPTIONS_INIT);
    const Generation generation = cpp(model).generate(array_of(prompt, prompt_count, "the prompt"), cpp(o),
                                                      [&](auto text) { return goes_on(o.on_text, o.user, text); });
    if (wants_tokens) token_result(tokens, count).give(generation.tokens);
    if (stop != nullptr) *stop = static_cast<int32_t>(generation.stop);
  });
}

bitmill_status bitmill_chat(bitmill_model* model, const char* conversation, const bitmill_generate_options* options,
                            char** message, int32_t* stop) {
  return guarded([&] {
    if (message != nullptr) *message = nullptr;
    const auto o = read_options(options, BITMILL_GENERATE_OPTIONS_INIT);
    const Generation generation =
        cpp(model).chat(conversation_from_json(required(conversation, "the conversation")), cpp(o), [&](auto& part) {
          return goes_on(o.on_reasoning, o.user, part.reasoning) && goes_on(o.on_text, o.user, part.content);
        });
    if (message != nullptr) Result(message, nullptr).give(to_json(generation.message()));
    if (stop != nullptr) *stop = static_cast<int32_t>(generation.stop);
  });
}

bitmill_status bitmill_embed_texts(bitmill_model* model, const char* const* texts, size_t count, float** vectors,
                                   size_t* width) {
  return bitmill_embed_texts_with(model, texts, count, nullptr, vectors, width);
}

bitmill_status bitmill_transcribe(bitmill_model* model, const char* file, size_t bytes,
                                  const bitmill_transcribe_options* options, char** text) {
  return guarded([&] {
    const Result result(text, nullptr);
    const auto o = read_options(options, BITMILL_TRANSCRIBE_OPTIONS_INIT);
    const std::string_view format = o.format != nullptr ? o.format : "text";
    check_transcription_format(format);
    TranscribeOptions settings{.translate = o.translate != 0, .timestamps = format != "text"};
    if (o.language != nullptr) settings.language = o.language;
    if (o.prompt != nullptr) settings.prompt = o.prompt;
    const std::string_view contents(array_of(file, bytes, "the file").data(), bytes);
    result.give(format_transcription(cpp(model).transcribe(contents, settings), format));
  });
}

bitmill_status bitmill_rerank(bitmill_model* model, const char* query, const char* const* documents, size_t count,
                              const bitmill_encode_options* options, float* scores) {
  return guarded([&] {
    array_of(scores, count, "the place for the scores");
    const auto o = read_options(options, BITMILL_ENCODE_OPTIONS_INIT);
    std::ranges::copy(cpp(model).rerank(required(query, "the query"), strings_of(documents, count), {o.truncate != 0}),
                      scores);
  });
}

bitmill_status bitmill_embed_texts_with(bitmill_model* model, const char* const* texts, size_t count,
                                        const bitmill_encode_options* options, float** vectors, size_t* width) {
  return guarded([&] {
    const Result result(vectors, nullptr);
    *required(width, "the place for the width") = 0;
    const auto o = read_options(options, BITMILL_ENCODE_OPTIONS_INIT);
    std::vector<float> values;
    for (const std::vector<float>& row : cpp(model).embed(strings_of(texts, count), {o.truncate != 0, o.dimensions}))
      values.insert(values.end(), row.begin(), row.end());
    result.give(values);
    if (count > 0) *width = values.size() / count;
  });
}

bitmill_status bitmill_embed_images(bitmill_model* model, const void* const* files, const size_t* sizes, size_t count,
                                    float** vectors, size_t* width) {
  return guarded([&] {
    const Result result(vectors, nullptr);
    *required(width, "the place for the width") = 0;
    std::vector<std::string> all;
    for (const size_t size : array_of(sizes, count, "the array of sizes")) {
      all.emplace_back(static_cast<const char*>(required(required(files, "the array of files")[all.size()], "a file")),
                       size);
    }
    std::vector<float> values;
    for (const std::vector<float>& row : cpp(model).embed_images(all))
      values.insert(values.end(), row.begin(), row.end());
    result.give(values);
    if (count > 0) *width = values.size() / count;
  });
}

bitmill_status bitmill_logits(bitmill_model* model, const int32_t* tokens, size_t count, float* logits) {
  return guarded([&] {
    required(logits, "the place for the logits");
    const int64_t vocab = cpp(model).vocab_size();
    cpp(model).logits(
        array_of(tokens, count, "the array of tokens"),
        [&](int64_t position, std::span<const float> rows) { std::ranges::copy(rows, logits + position * vocab); });
  });
}
