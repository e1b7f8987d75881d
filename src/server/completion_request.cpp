// Every field is read before any text is tokenized, so that a mistake costs little.
#include "server/completion_request.h"

#include <charconv>
#include <random>

#include "base/error.h"
#include "server/api_error.h"
#include "server/prompts.h"

namespace bitmill::server {
namespace {

constexpr size_t kMaxStops = 64;
constexpr size_t kMaxStopBytes = 1024;
constexpr int64_t kMaxChoices = 128;       // of one prompt
constexpr int64_t kCompletionTokens = 16;  // OpenAI's default for /v1/completions

uint64_t read_seed(const Field& field) {
  constexpr uint64_t kRandom = UINT64_MAX;  // -1, as for llama-server and vLLM
  if (const uint64_t seed = field.bits().value_or(kRandom); seed != kRandom) return seed;
  std::random_device source;
  return std::uniform_int_distribution<uint64_t>()(source);
}

Sampling read_sampling(RequestBody& body, const Sampling& usual) {
  return {.temperature = body["temperature"].number(0, 100).value_or(usual.temperature),
          .top_k = std::max<int32_t>(body["top_k"].integer(-1, INT32_MAX).value_or(usual.top_k), 0),
          .top_p = body["top_p"].number(0, 1).value_or(usual.top_p),
          .min_p = body["min_p"].number(0, 1).value_or(usual.min_p),
          .seed = read_seed(body["seed"])};
}

Penalties read_penalties(RequestBody& body) {
  const float llama_cpp_name = body["repeat_penalty"].number(0.01, 100).value_or(1);
  return {.repetition = body["repetition_penalty"].number(0.01, 100).value_or(llama_cpp_name),
          .frequency = body["frequency_penalty"].number(-2, 2).value_or(0),
          .presence = body["presence_penalty"].number(-2, 2).value_or(0)};
}

std::vector<TokenBias> read_biases(const Field& field, int32_t vocab) {
  std::vector<TokenBias> biases;
  for (const auto& [key, value] : field.members()) {
    int32_t id = -1;
    std::from_chars(key.data(), key.data() + key.size(), id);
    if (id < 0 || id >= vocab || key != std::to_string(id)) {
      field.refuse(fmt::format("must have token ids from 0 to {} as its keys", vocab - 1));
    }
    biases.push_back({id, value.number(-100, 100).value_or(0)});
  }
  if (std::ssize(biases) > kMaxBiases) field.refuse(fmt::format("may have at most {} tokens", kMaxBiases));
  return biases;
}

int64_t read_max_tokens(RequestBody& body, bool chat) {
  int64_t most = chat ? -1 : kCompletionTokens;
  for (const Field& field : {body["max_tokens"], body["max_completion_tokens"]}) {
    most = field.integer(-1, int64_t{1} << 53).value_or(most);
    if (most == 0) field.refuse("must be at least 1, or -1 for no limit");
  }
  return most < 0 ? INT64_MAX : most;
}

std::optional<int64_t> read_logprobs(RequestBody& body, bool chat) {
  if (!chat) return body["logprobs"].integer(0, kMaxTopLogprobs);
  const int64_t top = body["top_logprobs"].integer(0, kMaxTopLogprobs).value_or(0);
  if (body["logprobs"].boolean(false)) return top;
  if (top > 0) body["top_logprobs"].refuse("needs `logprobs` to be true");
  return std::nullopt;
}

/// All but the prompt.
Request read_generation(RequestBody& body, bool chat, const ServedModel& model) {
  Request request{.max_tokens = read_max_tokens(body, chat), .sampling = read_sampling(body, model.sampling)};
  if (const Field ids = body["stop_token_ids"]) {
    static_cast<void>(ids.items(kMaxStops));
    request.end_tokens = ids.token_ids(model.vocab);
  }
  if (!body["ignore_eos"].boolean(false)) {
    for (const int32_t id : model.tokenizer.end_tokens()) request.end_tokens.push_back(id);
  }
  request.logprobs = read_logprobs(body, chat);
  request.penalties = read_penalties(body);
  request.logit_bias = read_biases(body["logit_bias"], model.vocab);
  return request;
}

OutputOptions read_output(RequestBody& body, bool chat) {
  const Field streaming = body["stream_options"];
  streaming.allow_keys({"include_usage", "continuous_usage_stats", "include_obfuscation"});
  streaming["include_obfuscation"].allow_only({"false"}, "events are not padded");
  OutputOptions output{.chat = chat,
                       .stream = body["stream"].boolean(false),
                       .final_usage = streaming["include_usage"].boolean(false),
                       .continuous_usage = streaming["continuous_usage_stats"].boolean(false),
                       .choices_per_prompt = body["n"].integer(1, kMaxChoices).value_or(1)};
  const Field stops = body["stop"];
  for (const Field& stop : stops.is_text() ? std::vector{stops} : stops.items(kMaxStops)) {
    if (stop.text().size() > kMaxStopBytes) stop.refuse(fmt::format("may have at most {} bytes", kMaxStopBytes));
    if (!stop.text().empty()) output.stops.push_back(stop.text());
  }
  return output;
}

/// Fields that change no answer, and those that are fine while they ask for what happens anyway.
void read_the_rest(RequestBody& body, int64_t choices) {
  for (const char* key : {"model", "user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key"})
    body[key];
  body["response_format"].allow_only({R"({"type":"text"})"}, "the model's output is not constrained");
  body["modalities"].allow_only({R"(["text"])"}, "the model writes only text");
  body["store"].allow_only({"false"}, "nothing is stored");
  if (body["best_of"].json() != "1") body["best_of"].allow_only({std::to_string(choices)}, "choices are not ranked");
  body["suffix"].allow_only({R"("")"}, "the model only continues a text");
  body["cache_prompt"].allow_only({"true"}, "a cached prefix is always reused");
  body.refuse_unread();
}

void add_choices(CompletionRequest& request, Request sequence, const Field& source, const ServedModel& model) {
  if (std::ssize(sequence.prompt) >= model.context) {
    source.refuse(fmt::format("takes {} tokens, but the maximum context length is {} tokens, and an answer needs one",
                              sequence.prompt.size(), model.context),
                  "context_length_exceeded");
  }
  model.engine->check(sequence);
  request.output.prompt_tokens += std::ssize(sequence.prompt);
  for (int64_t i = 0; i < request.output.choices_per_prompt; ++i, ++sequence.sampling.seed) {
    request.sequences.push_back(sequence);
  }
}

MarkedText render(const ChatTemplate& chat, const std::string& request, const Field& messages) {
  try {
    return chat.render_request(request);
  } catch (const Error& error) {
    messages.refuse(fmt::format("could not be rendered: {}", error.what()));
  }
}

}  // namespace

CompletionRequest read_completion_request(std::string_view text, bool chat, const ServedModel& model,
                                          int64_t most_sequences) {
  if (model.engine == nullptr) throw ApiError(400, "the model is an encoder; use /v1/embeddings", "model");
  if (chat && !model.chat) {
    throw ApiError(400, "the model has no chat template; use /v1/completions, or serve it with --template", "model");
  }
  RequestBody body(text);
  CompletionRequest request{.output = read_output(body, chat)};
  Request sequence = read_generation(body, chat, model);
  request.output.logprobs = sequence.logprobs.has_value();
  const std::vector<Field> inputs = chat ? std::vector{body["messages"]} : split_inputs(body["prompt"]);
  Conversation conversation = chat ? read_conversation(body, *model.chat) : Conversation{};
  const bool echo = body["echo"].boolean(false);
  if (echo && (chat || sequence.logprobs)) {
    body["echo"].refuse("works only for completions without `logprobs`", "unsupported_value");
  }
  read_the_rest(body, request.output.choices_per_prompt);
  if (const int64_t count = std::ssize(inputs) * request.output.choices_per_prompt; count > most_sequences) {
    body[inputs.size() > 1 ? "prompt" : "n"].refuse(
        fmt::format("asks for {} choices, but one request may have {}", count, most_sequences));
  }

  for (const Field& input : inputs) {
    if (chat) {
      const MarkedText prompt = render(*model.chat, conversation.request, input);
      conversation.format.reasoning_end = reasoning_end_after(prompt);
      sequence.prompt = model.tokenizer.encode_prompt(prompt);
    } else {
      sequence.prompt = read_tokens(input, model, {});
    }
    add_choices(request, sequence, input, model);
    if (echo) request.output.echoes.push_back(input.is_text() ? input.text() : model.tokenizer.decode(sequence.prompt));
  }
  request.output.format = std::move(conversation.format);
  return request;
}

}  // namespace bitmill::server
