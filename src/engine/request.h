// What goes into the engine, and what comes out.
#pragma once

#include <cstdint>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/sampling.h"
#include "engine/token_constraint.h"

namespace bitmill {

using RequestId = uint64_t;  // from 1 up, in the order of arrival

constexpr int64_t kMaxTopLogprobs = 20;
constexpr int32_t kNoAdapter = -1;

constexpr int64_t kPositionAxes = 3;  // time, row and column

/// Rows of a prompt that come as vectors, such as an image's. They replace the embeddings of the tokens there.
struct EmbeddingSpan {
  /// Values that are costly to compute. The engine's thread asks for them only if the prefix cache lacks a row.
  struct Deferred {
    int64_t rows = 0;
    std::string digest;  // of all that decides them
    std::shared_future<std::vector<float>> values;
  };

  int64_t first = 0;          // in the prompt
  std::vector<float> values;  // [rows, Network::input_width()], as the first block takes them
  /// Each row's rotary position, counted from where the span starts and less than its rows: [rows], or
  /// [kPositionAxes, rows], or empty for 0, 1, 2... What follows goes on after the largest, so from here on a row's
  /// position may differ from its slot in the cache.
  std::vector<int32_t> positions;
  Deferred deferred;  // if it has rows, in place of `values`

  [[nodiscard]] int64_t rows(int64_t width) const {
    return deferred.rows > 0 ? deferred.rows : std::ssize(values) / width;
  }
};

/// When the text ends in all but the last of `tokens`, the last gets this bias, before any penalty.
struct SequenceBias {
  std::vector<int32_t> tokens;
  float bias = 0;  // minus infinity bans the token
};

/// The rules of a generation_config.json, as `transformers` means them. "The text" is the prompt and the answer.
struct TokenRules {
  int64_t min_tokens = 0;                       // no end token is drawn until the answer has this many
  std::vector<int32_t> suppress_tokens;         // never drawn; ids that the model lacks are ignored
  std::vector<int32_t> begin_suppress_tokens;   // the same, for the answer's first token alone
  std::vector<std::vector<int32_t>> bad_words;  // each has a bias of minus infinity, unless it is just an end token
  std::vector<SequenceBias> sequence_bias;
  int64_t no_repeat_ngram_size = 0;  // if not 0, no draw completes an n-gram that the text already has
};

struct Request {
  std::vector<int32_t> prompt;
  int64_t max_tokens = 1;  // at least 1; the context may end it sooner
  Sampling sampling;
  std::vector<int32_t> end_tokens;
  std::optional<int64_t> logprobs;  // if set, each draw comes with its own and with those of this many likeliest tokens
  /// With `logprobs`: each token of the prompt but the first comes back before the answer, as `Drawn::of_prompt`.
  bool prompt_logprobs = false;
  Penalties penalties;
  std::vector<TokenBias> logit_bias;
  TokenRules rules;
  /// Of this request alone. Where `rules` ban every token that it allows, it wins.
  std::shared_ptr<TokenConstraint> constraint;

  std::vector<EmbeddingSpan> embeddings;  // in order
  /// Requests find each other's prefixes in the cache only if this is the same.
  std::string cache_scope;
  /// How much of the prompt the next one is likely to start with: in a chat, all before the generation prompt. A
  /// recurrent network spends a step on keeping its state there. By default all but the last few tokens; 0 keeps none.
  std::optional<int64_t> stable_tokens;
  int32_t adapter = 0;  // of the network's, if it has any; each has a cache of its own
};

enum class Finish {
  not_yet,
  end_token,
  max_tokens,
  context_full,
  // The rest are failures of this request alone, and come with no token.
  not_finite,     // the model's logits are NaN or infinite
  no_token_left,  // the rules or the constraint allow none
};

struct TokenLogprob {
  int32_t token = 0;
  float logprob = 0;

  bool operator==(const TokenLogprob&) const = default;
};

/// Logprobs are those of the model's own distribution: before bias, penalties, masks, temperature and filters.
struct Drawn {
  RequestId request = 0;
  int32_t token = 0;
  Finish finish = Finish::not_yet;  // any other value marks the last that comes of the request
  int64_t cached_tokens = 0;        // of the prompt, that this request did not have to compute
  bool of_prompt = false;           // see `Request::prompt_logprobs`
  float logprob = 0;
  std::vector<TokenLogprob> top;  // likeliest first

  [[nodiscard]] bool failed() const { return finish >= Finish::not_finite; }
  /// If so, throws the `Error` that says why: `bad_file` for `not_finite`, and otherwise `invalid_argument`.
  void throw_if_failed() const;
};

}  // namespace bitmill
