// Which token Whisper writes next. Timestamps come in pairs around a stretch of text, and never go back.
#pragma once

#include <cstdint>
#include <random>
#include <span>
#include <vector>

namespace bitmill {

/// Ids are in the order: text, the end, other control tokens, timestamps.
struct SpeechRules {
  struct Choice {
    int32_t token = 0;
    float logprob = 0;  // among the tokens that the rules allow
  };

  int32_t end = 0;
  int32_t first_timestamp = 0;
  std::vector<int32_t> suppressed;           // each below `end`
  std::vector<int32_t> suppressed_at_first;  // each at most `end`

  /// A temperature of 0 is greedy.
  [[nodiscard]] Choice choose(std::span<const float> logits, std::span<const int32_t> written, bool timestamps,
                              float temperature, std::mt19937_64& random) const;
};

/// The logarithm of the sum of their exponentials.
float log_sum_exp(std::span<const float> logits);

}  // namespace bitmill
