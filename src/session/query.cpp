#include "session/query.h"

#include <algorithm>
#include <random>

#include "base/error.h"
#include "text/unicode.h"

namespace bitmill {
namespace {

uint64_t random_seed() {
  std::random_device source;
  return std::uniform_int_distribution<uint64_t>()(source);
}

/// Once anybody has said something about sampling, what nobody has said is neutral.
Sampling usual_sampling(const Query& query, const GenerationConfig& config) {
  if (config.do_sample == false) return {};
  const GenerateOptions& asked = query.options;
  const bool any = asked.temperature || asked.top_k || asked.top_p || asked.min_p || config.temperature ||
                   config.top_k || config.top_p || config.min_p;
  if (!any) return query.fallback;
  return {config.temperature.value_or(1), config.top_k.value_or(0), config.top_p.value_or(1), config.min_p.value_or(0)};
}

void refuse_unapplied(const GenerationConfig& config, const GenerateOptions& asked, const Sampling& sampling) {
  using Unapplied = GenerationConfig::Unapplied;
  for (const auto& [name, kind] : config.unapplied) {
    if (kind == Unapplied::rule) {
      fail(ErrorKind::unsupported,
           "the checkpoint asks for `{}`, which is not implemented; remove that generation setting", name);
    }
    if (asked.temperature || (kind == Unapplied::sampler && sampling.temperature == 0)) continue;
    fail(ErrorKind::unsupported,
         "the checkpoint chooses its tokens with `{}`, which is not implemented; give a temperature to sample instead",
         name);
  }
}

TokenRules rules_of(const GenerationConfig& config, int32_t vocab, int64_t prompt_tokens) {
  const auto can_occur = [&](const std::vector<int32_t>& ids) { return !ids.empty() && std::ranges::max(ids) < vocab; };
  const int64_t to_min_length = std::max<int64_t>(config.min_length.value_or(0) - prompt_tokens, 0);
  TokenRules rules{.min_tokens = config.min_new_tokens ? *config.min_new_tokens : to_min_length,
                   .suppress_tokens = config.suppress_tokens,
                   .begin_suppress_tokens = config.begin_suppress_tokens,
                   .no_repeat_ngram_size = config.no_repeat_ngram_size.value_or(0)};
  std::ranges::copy_if(config.bad_words_ids, std::back_inserter(rules.bad_words), can_occur);
  for (const auto& [tokens, bias] : config.sequence_bias) {
    if (can_occur(tokens)) rules.sequence_bias.push_back({tokens, bias});
  }
  return rules;
}

}  // namespace

Sampling choose_sampling(const GenerateOptions& asked, const Sampling& rest) {
  return {asked.temperature.value_or(rest.temperature), asked.top_k.value_or(rest.top_k),
          asked.top_p.value_or(rest.top_p), asked.min_p.value_or(rest.min_p), asked.seed ? *asked.seed : random_seed()};
}

std::vector<std::string> choose_stops(const Query& query, const ModelText& text) {
  std::vector<std::string> stops = query.options.stop.empty() ? text.generation().stop_strings : query.options.stop;
  std::erase(stops, "");
  if (stops.size() > kMaxStops || std::ranges::any_of(stops, [](auto& stop) { return stop.size() > kMaxStopBytes; })) {
    fail(ErrorKind::invalid_argument, "there may be {} stop strings, of {} bytes each", kMaxStops, kMaxStopBytes);
  }
  for (const std::string& stop : stops) require_utf8(stop, "a stop string");
  return stops;
}

Request make_request(const Query& query, const ModelText& text, int32_t vocab, int64_t prompt_tokens) {
  const GenerateOptions& asked = query.options;
  const GenerationConfig& config = text.generation();
  Request request;
  request.max_tokens = asked.max_tokens.value_or(config.max_new_tokens ? *config.max_new_tokens : INT64_MAX);
  request.sampling = choose_sampling(asked, usual_sampling(query, config));
  if (!query.echo || asked.max_tokens != 0) refuse_unapplied(config, asked, request.sampling);
  request.penalties = {.repetition = asked.repetition_penalty.value_or(config.repetition_penalty.value_or(1)),
                       .frequency = asked.frequency_penalty.value_or(config.frequency_penalty.value_or(0)),
                       .presence = asked.presence_penalty.value_or(config.presence_penalty.value_or(0)),
                       .window = query.penalty_window.value_or(config.penalty_last_n.value_or(INT32_MAX))};
  request.rules = rules_of(config, vocab, prompt_tokens);
  request.rules.min_tokens = asked.min_tokens.value_or(request.rules.min_tokens);
  request.logit_bias = query.logit_bias;
  request.logprobs = query.logprobs;
  request.prompt_logprobs = query.echo && query.logprobs;
  if (query.echo && request.max_tokens == 0) request.max_tokens = 1;
  request.cache_scope = query.cache_scope;

  request.end_tokens = query.stop_tokens;
  if (!asked.ignore_end_tokens)
    std::ranges::copy(text.tokenizer().end_tokens(), std::back_inserter(request.end_tokens));
  if (std::holds_alternative<Gap>(query.input)) {
    std::ranges::copy(fill_in_end_tokens(text), std::back_inserter(request.end_tokens));
  }
  // A control token has no text, but clients still name it as a stop string.
  for (const std::string& stop : choose_stops(query, text)) {
    const std::optional<int32_t> token = text.token_of(stop);
    if (token && text.tokenizer().is_control(*token)) request.end_tokens.push_back(*token);
  }
  return request;
}

}  // namespace bitmill
