// Reads the requests for a chat completion and for a completion.
#include <algorithm>
#include <array>
#include <charconv>

#include "base/error.h"
#include "server/dialects/openai.h"
#include "session/conversation_json.h"

namespace bitmill::server::openai {
namespace {

constexpr int64_t kMaxChoices = 128;       // of one prompt
constexpr int64_t kCompletionTokens = 16;  // OpenAI's default for /v1/completions

std::vector<TokenBias> read_biases(const JsonField& field, int32_t vocab) {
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

/// A regular expression for exactly these texts.
std::string read_choices(const JsonField& list) {
  if (list.items().empty()) list.refuse("must be a list of one string or more");
  std::string regex;
  for (const JsonField& choice : list.items()) {
    regex += regex.empty() ? "(" : "|(";
    for (const char c : choice.text()) {
      if (std::string_view(R"(\^$.|?*+()[]{})").find(c) != std::string_view::npos) regex += '\\';
      regex += c;
    }
    regex += ')';
  }
  return regex;
}

/// OpenAI's field, then vLLM's and llama-server's.
void read_constraint(RequestBody& body, GenerateOptions& options) {
  read_response_format(body["response_format"], options);
  JsonFields structured(body["structured_outputs"]);
  const auto take = [](const JsonField& field, std::string source, std::string& chosen) {
    if (!chosen.empty() && chosen != source) field.refuse("contradicts another field of the request");
    chosen = std::move(source);
  };
  for (const JsonField& schema : {structured["json"], body["guided_json"], body["json_schema"]}) {
    if (schema) take(schema, schema.is_text() ? schema.text() : read_schema(schema), options.json_schema);
  }
  if (const JsonField any = structured["json_object"]; any.boolean(false))
    take(any, kAnyJsonObject, options.json_schema);
  for (const JsonField& regex : {structured["regex"], body["guided_regex"]}) {
    if (regex) take(regex, regex.text(), options.regex);
  }
  for (const JsonField& list : {structured["choice"], body["guided_choice"]}) {
    if (list) take(list, read_choices(list), options.regex);
  }
  for (const JsonField& grammar : {structured["grammar"], body["guided_grammar"], body["grammar"]}) {
    if (grammar) take(grammar, grammar.text(), options.grammar);
  }
  structured.refuse_unread();
}

/// Those of OpenAI, vLLM and llama-server that are not implemented, and the value at which each changes nothing.
void require_neutral(RequestBody& body) {
  const auto require = [&](std::string_view value, std::initializer_list<std::string_view> names) {
    for (const std::string_view name : names) body[name].allow_only({value}, "it is not implemented");
  };
  require("false", {"use_beam_search", "include_stop_str_in_output", "return_token_ids", "return_tokens_as_token_ids",
                    "return_tokens", "return_progress", "post_sampling_probs"});
  require("true", {"include_reasoning", "spaces_between_special_tokens"});
  require("0", {"n_probs", "min_keep", "n_indent"});
  require("[]", {"functions", "bad_words", "lora"});
  require(R"("none")", {"function_call"});
}

/// What the two routes share.
Query read_query(RequestBody& body, const Target& target) {
  Query query = query_for(body, target);
  read_sampling(body, query);
  query.echo = body["echo"].boolean(false);
  for (const JsonField& most : {body["n_predict"], body["max_tokens"], body["max_completion_tokens"]}) {
    if (most) query.options.max_tokens = query.echo && most.json() == "0" ? 0 : read_max_tokens(most);
  }
  query.options.min_tokens = body["min_tokens"].integer(0, INT32_MAX);
  query.show_control = !body["skip_special_tokens"].boolean(true);
  if (const auto keep = body["truncate_prompt_tokens"].integer(-1, INT32_MAX)) {
    query.keep_last = *keep > 0 ? *keep : target.session.context() - 1;
  }
  if (!body["cache_prompt"].boolean(true)) query.cache_scope = random_id();
  read_constraint(body, query.options);
  query.options.stop = read_stops(body["stop"]);
  query.options.ignore_end_tokens = body["ignore_eos"].boolean(false);
  query.choices = body["n"].integer(1, kMaxChoices).value_or(1);
  query.logit_bias = read_biases(body["logit_bias"], target.session.vocab());
  if (const JsonField ids = body["stop_token_ids"]; !ids.items(kMaxStops).empty()) {
    query.stop_tokens = ids.token_ids(target.session.vocab());
  }

  body.ignore({"model", "user", "metadata", "service_tier", "safety_identifier", "store", "keep_alive", "verbosity",
               "prompt_cache_retention", "prompt_cache_options", "prediction", "request_id", "priority", "id_slot",
               "timings_per_token", "n_keep"});
  body["modalities"].allow_only({R"(["text"])"}, "the model writes only text");
  body["best_of"].allow_only({"1", std::to_string(query.choices)}, "choices are not ranked");
  require_neutral(body);
  return query;
}

/// Also refuses what has not been read by now.
Generating read_shape(RequestBody& body, const Query& query, int64_t prompts, const Target& target,
                      CompletionShape& shape) {
  Generating work{.stream = body["stream"].boolean(false)};
  JsonFields streaming(body["stream_options"]);
  shape.final_usage = streaming["include_usage"].boolean(false);
  shape.continuous_usage = streaming["continuous_usage_stats"].boolean(false);
  streaming.ignore({"include_obfuscation"});
  streaming.refuse_unread();
  body.refuse_unread();
  shape.logprobs = query.logprobs.has_value();
  shape.choices_per_prompt = query.choices;
  if (const int64_t count = prompts * query.choices; count > target.most_sequences) {
    body[prompts > 1 ? "prompt" : "n"].refuse(
        fmt::format("asks for {} choices, but one request may have {}", count, target.most_sequences));
  }
  if (shape.logprobs && !work.stream) {
    const int64_t asked = query.options.max_tokens.value_or(query.options.ignore_end_tokens ? INT64_MAX : 1);
    if (prompts * query.choices * std::min(asked, target.session.context()) > kMaxHeldLogprobs) refuse_held_logprobs();
    work.tokens_left = kMaxHeldLogprobs;
  }
  return work;
}

}  // namespace

Work read_chat(RequestBody& body, const Target& target) {
  require_chat(target);
  Query query = read_query(body, target);
  query.input = read_conversation(body);
  for (const JsonField& message : body["messages"].items()) {
    message["role"].allow_only({R"("system")", R"("developer")", R"("user")", R"("assistant")", R"("tool")"},
                               "there is no other");
    const bool needs_content = message["role"].text() != "assistant" && message["role"].text() != "tool";
    if (needs_content && !message["content"]) message["content"].refuse("is missing");
  }
  if (!body["continue_final_message"]) start_anew_if_constrained(query);
  const int64_t top = body["top_logprobs"].integer(0, kMaxTopLogprobs).value_or(0);
  if (body["logprobs"].boolean(false)) query.logprobs = top;
  if (top > 0 && !query.logprobs) body["top_logprobs"].refuse("needs `logprobs` to be true");
  if (query.echo) body["echo"].refuse("works only for a completion", "unsupported_value");
  body["add_special_tokens"].allow_only({"false"}, "the chat template adds them");
  body["reasoning_format"].allow_only({R"("auto")", R"("deepseek")"}, "reasoning comes as `reasoning_content`");

  CompletionShape shape{.chat = true};
  Generating work = read_shape(body, query, 1, target, shape);
  add_choices(work, query, body["messages"], target);
  work.writer = make_completion_writer(shape, work.stream, target);
  return work;
}

Work read_completion(RequestBody& body, const Target& target) {
  Query query = read_query(body, target);
  query.options.max_tokens = query.options.max_tokens.value_or(kCompletionTokens);
  if (const JsonField top = body["logprobs"]; top.json() != "false") query.logprobs = top.integer(0, kMaxTopLogprobs);
  body["add_special_tokens"].allow_only({"true"}, "send token ids for a prompt without them");
  const std::string suffix = body["suffix"].text_or_empty();
  const JsonField prompt = body["prompt"];
  if (!prompt.is_text() && (!prompt.is_list() || prompt.is_empty())) {
    prompt.refuse("must be a string, a list of token ids, or a list of those that is not empty");
  }
  const std::vector<JsonField> inputs =
      prompt.is_text() || prompt.starts_with_number() ? std::vector{prompt} : prompt.items(kMaxInputs);

  CompletionShape shape;
  Generating work = read_shape(body, query, std::ssize(inputs), target, shape);
  for (const JsonField& input : inputs) {
    if (!suffix.empty()) {
      query.input = Gap{input.text(), suffix};
    } else if (input.is_list()) {
      query.input = input.token_ids(target.session.vocab());
    } else {
      query.input = input.text();
    }
    add_choices(work, query, input, target);
  }
  work.writer = make_completion_writer(shape, work.stream, target);
  return work;
}

}  // namespace bitmill::server::openai
