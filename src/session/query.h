// What any front end can ask of a model, and how the checkpoint's own settings fill in the rest.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "bitmill/model.h"
#include "engine/request.h"
#include "session/fill_in.h"
#include "session/model_text.h"

namespace bitmill {

constexpr size_t kMaxStops = 64;
constexpr size_t kMaxStopBytes = 1024;

struct Query {
  /// Unless it is a conversation, only stop strings are looked for in the answer.
  std::variant<std::vector<int32_t>, std::string, Gap, Conversation> input;
  GenerateOptions options;
  /// For when neither the caller nor the checkpoint says how to sample.
  Sampling fallback{.temperature = 0.7F, .min_p = 0.05F};
  int64_t choices = 1;                    // choice i draws with the seed + i
  std::optional<int64_t> penalty_window;  // as in `Penalties`
  std::vector<int32_t> stop_tokens;
  std::vector<TokenBias> logit_bias;
  std::optional<int64_t> logprobs;  // as in `Request`
  bool echo = false;                // the answer starts with the prompt, and may then have no tokens of its own
  bool show_control = false;        // control tokens have their text
  int64_t keep_last = INT64_MAX;    // tokens of the prompt
  std::string cache_scope;
};

/// Settings that are left empty come from `rest`; the seed is then random.
Sampling choose_sampling(const GenerateOptions& asked, const Sampling& rest);
/// Those of the query, or else of the checkpoint.
std::vector<std::string> choose_stops(const Query& query, const ModelText& text);
/// All but the prompt. `vocab` is the number of ids that may be drawn. Throws `unsupported` if the checkpoint
/// asks for what is not implemented. A query's own temperature replaces the checkpoint's search or sampler.
Request make_request(const Query& query, const ModelText& text, int32_t vocab, int64_t prompt_tokens);

}  // namespace bitmill
