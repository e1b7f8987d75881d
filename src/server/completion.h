// The response to a completion or chat request, as one JSON object or as server-sent events.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <string>

#include "server/choice.h"

namespace bitmill::server {

class Completion {
 public:
  /// The model outlives it.
  Completion(const ServedModel& model, OutputOptions options, size_t choices);
  Completion(const Completion&) = delete;
  Completion& operator=(const Completion&) = delete;

  /// Takes a token of a choice that has not finished. A stream gets an event for each, even one with no text, so that
  /// clients can time tokens, and a proxy sees life while a tool call is held back.
  std::string push(size_t choice, const Drawn& drawn);
  /// Once all have finished: the whole response, or a stream's last events.
  std::string finish();

  [[nodiscard]] bool streams() const { return options_.stream; }
  [[nodiscard]] size_t choices() const { return choices_.size(); }
  [[nodiscard]] bool finished(size_t choice) const { return !choices_[choice].choice.finish_reason().empty(); }
  [[nodiscard]] int64_t tokens(size_t choice) const { return choices_[choice].tokens; }
  [[nodiscard]] int64_t prompt_tokens() const { return options_.prompt_tokens; }
  [[nodiscard]] int64_t completion_tokens() const { return completion_tokens_; }

 private:
  struct Progress {
    Choice choice;
    int64_t tokens = 0;
    int64_t calls = 0;
  };

  std::string choice_json(size_t index);
  std::string message_json(Progress& progress, const Reply& reply) const;
  [[nodiscard]] std::string envelope(std::string_view choices, bool with_usage) const;

  OutputOptions options_;
  std::string head_;  // the fields that every event repeats
  std::deque<Progress> choices_;
  int64_t completion_tokens_ = 0;
  int64_t cached_tokens_ = 0;
};

/// One server-sent event.
std::string event(std::string_view data);

}  // namespace bitmill::server
