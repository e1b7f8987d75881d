// What goes into the engine, and what comes out.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "engine/sampling.h"

namespace bitmill {

using RequestId = uint64_t;  // from 1 up, in the order of arrival

constexpr int64_t kMaxTopLogprobs = 20;

struct Request {
  std::vector<int32_t> prompt;
  int64_t max_tokens = 1;  // at least 1; the context may end it sooner
  Sampling sampling;
  std::vector<int32_t> end_tokens;
  std::optional<int64_t> logprobs;  // if set, each draw comes with its own and with those of this many likeliest tokens
  Penalties penalties;
  std::vector<TokenBias> logit_bias;
  /// Later prompts may share only a part of this one. A recurrent network spends a step on keeping a state for them.
  bool may_fork = true;
};

enum class Finish { not_yet, end_token, max_tokens, context_full };

struct TokenLogprob {
  int32_t token = 0;
  float logprob = 0;

  bool operator==(const TokenLogprob&) const = default;
};

/// Logprobs are those of the model's own distribution: before bias, penalties, temperature and filters.
struct Drawn {
  RequestId request = 0;
  int32_t token = 0;
  Finish finish = Finish::not_yet;  // any other value marks the request's last token
  int64_t cached_tokens = 0;        // of the prompt, that this request did not have to compute
  float logprob = 0;
  std::vector<TokenLogprob> top;  // likeliest first
};

}  // namespace bitmill
