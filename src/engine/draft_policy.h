// How many tokens to guess for a request, from how its earlier guesses fared.
//
// With `kAutoDraftTokens` all requests also share a budget of time. Every step adds a small part of its own time to it,
// and every right guess the time that it saved. Whatever speculation does is paid for in advance, and is left undone if
// the budget is short. So no text and no traffic, however they mislead the estimates, lose more than that small part
// and what the budget started with.
#pragma once

#include <cstdint>
#include <optional>
#include <random>
#include <span>

#include "engine/engine.h"
#include "engine/step_costs.h"

namespace bitmill {

/// The guesses of all requests in one step. With more rows than this, checking them is no longer nearly free.
constexpr int64_t kMaxDraftRows = 32;

/// The most guesses of one step.
int64_t most_guesses(const Network& network, const EngineOptions& options);

inline bool uses_draft_head(const Network& network, const EngineOptions& options) {
  return network.draft_head && options.draft_tokens != 0 && options.draft == nullptr;
}

class DraftPolicy {
 public:
  /// Of one request.
  struct Record {
    // With a given depth: further while guesses are right, and not at all for a while after wrong ones.
    int64_t allowance = kMaxDraftTokens;
    int64_t resumes_at = 0;  // a length of the text
    int64_t probes_at = 0;   // likewise
    int misses = 0;          // in a row
    // With `kAutoDraftTokens`: fading counts of single guesses.
    double hits = 0;
    double trials = 2;
  };

  struct HeadPlan {
    int64_t count = 0;  // for each request
    bool checked = false;
  };

  DraftPolicy(const Network& network, const StepCosts& costs, const EngineOptions& options);

  /// N-grams must first show that they pay, and a head that it does not.
  [[nodiscard]] Record first_record() const { return {.hits = has_head_ ? 1.4 : 0}; }
  /// For each step that only decodes, before its guesses are planned. Returns whether the head must rest, since the
  /// budget cannot pay for filling its cache.
  bool begin_step(int64_t batch);
  /// For all the requests of a step. While guesses do not pay, it now and then makes one that is only compared with
  /// the draw. `length` is of the first request's text.
  HeadPlan plan_head(std::span<Record* const> records, int64_t length, int64_t most, bool common_only);
  /// How many of the host's guesses the budget allows a step, up to `most`.
  [[nodiscard]] int64_t affordable(int64_t batch, int64_t most) const;
  void charge_host(int64_t batch, int64_t guesses, bool has_waited);
  /// For a step that has checked guesses.
  void credit(int64_t batch, int64_t accepted);

  /// For a text of this length, among `running` requests.
  [[nodiscard]] int64_t depth(const Record& record, int64_t length, int64_t running) const;
  void update(Record& record, int64_t length, int64_t guessed, int64_t accepted) const;
  /// If so, a token drawn without guesses is compared with what the guess would have been, which costs the device
  /// nothing. So guessing starts only once it is known to pay.
  [[nodiscard]] bool measures_idle(int64_t running) const { return is_auto_ && !has_head_ && running <= kMaxDraftRows; }
  /// See `EngineOptions::assumed_acceptance`.
  [[nodiscard]] bool pretends() const { return assumed_.has_value(); }
  /// How many of these guesses are to count as right, if it pretends.
  int64_t assume(int64_t guesses);

 private:
  [[nodiscard]] int64_t best_depth(double acceptance, int64_t running) const;
  [[nodiscard]] int64_t best_head_depth(std::span<const double> acceptances, int64_t most, bool common_only) const;

  bool is_auto_;
  int64_t most_;
  std::optional<double> assumed_;
  bool has_head_;
  StepCosts costs_;
  double opening_;  // of the budget
  double budget_ = opening_;
  bool rests_ = false;
  std::mt19937 coin_;
};

}  // namespace bitmill
