// One answer: drawn tokens become text, which ends at a stop string and is split into a chat reply's parts.
#pragma once

#include <cstddef>
#include <deque>
#include <string_view>
#include <utility>

#include "server/completion_request.h"
#include "server/logprobs.h"
#include "text/reply/stop_strings.h"

namespace bitmill::server {

/// What has not been sent yet. A stream takes it after each token and a whole response at the end, so the two agree.
struct ChoiceOutput {
  Reply reply;
  LogprobLists logprobs;
};

class Choice {
 public:
  /// The first two outlive the choice.
  Choice(const Tokenizer& tokenizer, const OutputOptions& options, std::string echo);

  /// Only until it has finished.
  void push(const Drawn& drawn);
  ChoiceOutput take() { return std::exchange(output_, {}); }
  /// OpenAI's word, or nothing while it goes on.
  [[nodiscard]] std::string_view finish_reason() const { return finish_reason_; }

 private:
  struct HeldToken {
    Drawn drawn;
    size_t offset;
  };

  std::string decode(const Drawn& drawn);
  void release_logprobs(bool all);

  const Tokenizer* tokenizer_;
  const OutputOptions* options_;
  StreamDecoder decoder_;
  StopStrings stops_;
  ReplyParser parser_;
  std::deque<HeldToken> held_;  // whose text may yet turn out to be a stop string
  size_t decoded_ = 0;          // characters
  size_t released_ = 0;
  ChoiceOutput output_;
  std::string_view finish_reason_;
};

}  // namespace bitmill::server
