// Guesses how texts go on, for speculative decoding. A wrong guess costs time, and never changes the text.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "engine/memory_plan.h"

namespace bitmill {

struct Guess {
  std::span<const int32_t> text;
  Sampling sampling;
  int64_t most = 0;
  std::vector<int32_t>* tokens = nullptr;  // empty; gets up to `most`
};

class Drafter {
 public:
  virtual ~Drafter() = default;
  /// Whether a guess is likely once this text has one more token.
  [[nodiscard]] virtual bool is_promising(std::span<const int32_t> text) const = 0;
  /// Guesses only ids below `candidates`, or ids from the text.
  virtual void guess(std::span<const Guess> guesses, int64_t candidates) = 0;
  virtual void warm_up(int64_t /*candidates*/) {}
};

/// Continues a text as it went on after the last time that it ended in the same way.
std::unique_ptr<Drafter> make_ngram_drafter();
std::unique_ptr<Drafter> make_model_drafter(Device& device, const Network& network, const NetworkPlan& plan,
                                            KvType kv_type);

/// How far to guess for one request: further while guesses are right, and not at all for a while after wrong ones.
class Backoff {
 public:
  /// For a text of this length.
  [[nodiscard]] int64_t allowance(int64_t length) const { return length >= resumes_at_ ? allowance_ : 0; }
  void record(int64_t length, int64_t guessed, int64_t accepted);

 private:
  int64_t allowance_ = kMaxDraftTokens;
  int64_t resumes_at_ = 0;
  int misses_ = 0;  // in a row
};

}  // namespace bitmill
