// One answer as it is written: drawn tokens go in; reasoning, text, calls, logprobs and counts come out.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "bitmill/model.h"
#include "engine/request.h"
#include "text/reply/parser.h"
#include "text/tokenizer.h"

namespace bitmill {

struct ScoredToken {
  int32_t token = 0;
  std::optional<float> logprob;  // the first token of a prompt has none
  std::vector<TokenLogprob> top;
  size_t offset = 0;  // the characters of the text before it
};

struct Usage {
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;     // of those
  int64_t generated_tokens = 0;  // with the end token
  int64_t reasoning_tokens = 0;  // of those
  double prompt_seconds = 0;     // until the first token
  double decode_seconds = 0;     // from then on
};

struct Echo {
  std::string text;  // of the prompt
  int32_t first_token = 0;
  bool alone = false;  // no token follows it
};

/// What the choices of one query share.
struct AnswerSetup {
  Tokenizer tokenizer;
  ReplyFormat format;
  DecodeOptions decoding;
  int64_t prompt_tokens = 0;
  bool logprobs = false;
  std::optional<Echo> echo;
};

/// A stream takes what is new after each token and a whole response takes it at the end, so the two agree.
class Answer {
 public:
  explicit Answer(std::shared_ptr<const AnswerSetup> setup);

  /// Only until it has a `stop`. Throws if the engine has given the request up.
  void push(const Drawn& drawn);
  Reply take() { return std::exchange(reply_, {}); }
  std::vector<ScoredToken> take_logprobs() { return std::exchange(scored_, {}); }

  [[nodiscard]] const std::optional<StopReason>& stop() const { return stop_; }
  /// The one that ended it, or null.
  [[nodiscard]] const std::string* stop_string() const { return parser_.stopped(); }
  [[nodiscard]] const Usage& usage() const { return usage_; }

 private:
  std::string decode(int32_t token);
  void echo_token(ScoredToken scored);
  void count_token(const Drawn& drawn);

  std::shared_ptr<const AnswerSetup> setup_;
  StreamDecoder decoder_;
  StreamDecoder echo_decoder_;
  size_t echoed_ = 0;  // characters
  ReplyParser parser_;
  Reply reply_;
  std::vector<ScoredToken> scored_;
  std::deque<std::pair<size_t, ScoredToken>> held_;  // by their first byte; they may yet turn out to be a stop string
  size_t bytes_ = 0;
  size_t characters_ = 0;
  std::optional<StopReason> stop_;
  Usage usage_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// Letters and digits that nobody can guess.
std::string random_id();

}  // namespace bitmill
