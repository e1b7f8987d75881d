// How many tokens to guess for a request, from how its earlier guesses fared.
#pragma once

#include <cstdint>
#include <optional>
#include <random>

#include "engine/engine.h"

namespace bitmill {

/// The guesses of all requests in one step. With more rows than this, checking them is no longer nearly free.
constexpr int64_t kMaxDraftRows = 32;

/// The most guesses of one step.
int64_t most_guesses(const EngineOptions& options);

class DraftPolicy {
 public:
  /// Of one request.
  struct Record {
    // With a given depth: further while guesses are right, and not at all for a while after wrong ones.
    int64_t allowance = kMaxDraftTokens;
    int64_t resumes_at = 0;  // a length of the text
    int misses = 0;          // in a row
    // With `kAutoDraftTokens`: fading counts of single guesses. It starts as if two had been wrong.
    double hits = 0;
    double trials = 2;
  };

  DraftPolicy(const Device& device, const Network& network, bool has_experts, const EngineOptions& options);

  /// For a text of this length, among `running` requests.
  [[nodiscard]] int64_t depth(const Record& record, int64_t length, int64_t running) const;
  static void update(Record& record, int64_t length, int64_t guessed, int64_t accepted);
  /// If so, a token drawn without guesses is compared with what the guess would have been, which costs the device
  /// nothing. So guessing starts only once it is known to pay.
  [[nodiscard]] bool measures_idle(int64_t running) const { return is_auto_ && running <= kMaxDraftRows; }
  /// See `EngineOptions::assumed_acceptance`.
  [[nodiscard]] bool pretends() const { return assumed_.has_value(); }
  bool is_right(int32_t guess, int32_t drawn);

 private:
  [[nodiscard]] int64_t best_depth(double acceptance, int64_t running) const;
  [[nodiscard]] double step_time(double rows) const;

  bool is_auto_;
  int64_t most_;
  std::optional<double> assumed_;
  bool is_gpu_;
  bool has_experts_;
  bool is_recurrent_;
  std::mt19937 coin_;
};

}  // namespace bitmill
