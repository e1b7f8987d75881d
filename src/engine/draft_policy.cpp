#include "engine/draft_policy.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "models/draft_head.h"

namespace bitmill {
namespace {

constexpr int kMostMisses = 5;  // the pause doubles up to 2^this tokens
constexpr int64_t kDraftModelTokens = 4;
constexpr int64_t kMostAutoTokens = 7;
constexpr double kFading = 0.9;       // of a trial's weight, with each later one
constexpr double kHeadFading = 0.97;  // a head's luck changes more slowly
constexpr double kGoodHead = 0.85;    // an acceptance; where even this would not pay, there is nothing to find out
constexpr double kMostTokensToProbe = 16;
constexpr int64_t kBlockProbe = 3;   // guesses
constexpr double kLeastGain = 1.05;  // that is worth the formula's errors

// The budget. With these, 256 tokens lose just under 2%, and a longer text less.
constexpr double kAllowedLoss = 0.0125;
constexpr double kOpeningSteps = 2;
constexpr double kOpeningTries = 4;  // a costly draft gets enough for this many, so that bad luck does not stop it
constexpr double kMostOpenings = 4;  // that it saves up, for a bad stretch in a good text
// A batch takes as long as its unluckiest request, so this much of each one's gain in a step does not count.
constexpr double kStraggling = 0.1;  // tokens

int64_t most_tokens(const Network& network, const EngineOptions& options) {
  const bool is_auto = options.draft_tokens == kAutoDraftTokens;
  if (uses_draft_head(network, options) && network.draft_head->block > 0) {
    return std::min(is_auto ? kMaxDraftTokens : options.draft_tokens, network.draft_head->block - 1);
  }
  return !is_auto ? options.draft_tokens : options.draft != nullptr ? kDraftModelTokens : kMostAutoTokens;
}

}  // namespace

int64_t most_guesses(const Network& network, const EngineOptions& options) {
  const int64_t all = most_tokens(network, options) * options.slots;
  return options.assumed_acceptance ? all : std::min(all, kMaxDraftRows);
}

DraftPolicy::DraftPolicy(const Network& network, const StepCosts& costs, const EngineOptions& options)
    : is_auto_(options.draft_tokens == kAutoDraftTokens && options.draft == nullptr),
      most_(most_tokens(network, options)),
      assumed_(options.assumed_acceptance),
      has_head_(uses_draft_head(network, options)),
      costs_(costs),
      opening_(std::max(kOpeningSteps, kOpeningTries * (costs.guess_time(1, 1, false) + costs.fill_time(1)))) {}

// A head rests until it has a fair chance again, since its guesses need rows before them that are not blank.
bool DraftPolicy::begin_step(int64_t batch) {
  if (!is_auto_) return false;
  budget_ = std::min(budget_ + kAllowedLoss * costs_.step_time(batch), kMostOpenings * opening_);
  if (!has_head_) return false;
  const double fill = costs_.fill_time(batch);
  rests_ = budget_ < std::max(fill, rests_ ? opening_ : 0);
  if (!rests_) budget_ -= fill;
  return rests_;
}

int64_t DraftPolicy::affordable(int64_t batch, int64_t most) const {
  if (!is_auto_) return most;
  const double limit = costs_.step_time(batch) + budget_ - costs_.wait_time();
  int64_t count = 0;
  while (count < std::min(most, kMaxDraftRows) && costs_.step_time(batch, count + 1) <= limit) ++count;
  return count;
}

void DraftPolicy::charge_host(int64_t batch, int64_t guesses, bool has_waited) {
  budget_ -= costs_.step_time(batch, guesses) - costs_.step_time(batch) + (has_waited ? costs_.wait_time() : 0);
}

void DraftPolicy::credit(int64_t batch, int64_t accepted) {
  const double each = static_cast<double>(accepted) / static_cast<double>(batch);
  budget_ += (each - (batch > 1 ? kStraggling : 0)) * costs_.step_time(batch);
}

int64_t DraftPolicy::depth(const Record& record, int64_t length, int64_t running) const {
  if (is_auto_) return best_depth(record.hits / record.trials, running);
  if (assumed_) return most_;
  return length < record.resumes_at ? 0 : std::min({most_, record.allowance, kMaxDraftRows / running});
}

void DraftPolicy::update(Record& record, int64_t length, int64_t guessed, int64_t accepted) const {
  const double fading = has_head_ ? kHeadFading : kFading;
  const int64_t further = accepted == guessed ? 2 * record.allowance : std::max(accepted + 1, guessed / 2);
  record.allowance = std::min(further, kMaxDraftTokens);
  record.misses = accepted > 0 ? 0 : std::min(record.misses + 1, kMostMisses);
  record.resumes_at = length + (int64_t{1} << record.misses) - 2;
  if (accepted > 0) record.probes_at = 0;
  for (int64_t i = 0; i < std::min(accepted + 1, guessed); ++i) {  // nothing is known of those after a wrong one
    record.hits = record.hits * fading + (i < accepted ? 1 : 0);
    record.trials = record.trials * fading + 1;
  }
}

int64_t DraftPolicy::assume(int64_t guesses) {
  int64_t right = 0;
  while (assumed_ && right < guesses && static_cast<double>(coin_()) * 0x1p-32 < *assumed_) ++right;
  return right;
}

DraftPolicy::HeadPlan DraftPolicy::plan_head(std::span<Record* const> records, int64_t length, int64_t most,
                                             bool common_only) {
  const int64_t batch = std::ssize(records);
  most = std::min(most, most_);
  if (is_auto_ || !assumed_) most = std::min(most, kMaxDraftRows / batch);
  if (!is_auto_) return {most, most > 0};
  while (most > 0 && costs_.head_time(batch, most, common_only) > budget_) --most;
  std::vector<double> acceptances;
  // Counting one more miss keeps a request's first guesses few.
  for (const Record* record : records) acceptances.push_back(record->hits / (record->trials + 1));
  int64_t depth = best_head_depth(acceptances, most, common_only);

  if (Record& first = *records[0]; depth == 0 && length >= first.probes_at) {
    std::ranges::fill(acceptances, kGoodHead);
    depth = std::min(best_head_depth(acceptances, most, common_only), kBlockProbe);
    if (depth > 0) first.probes_at = length + static_cast<int64_t>(std::min(first.trials, kMostTokensToProbe));
    if (depth > 0 && !costs_.is_block) {  // a block needs the step's rows, so its guesses are always checked
      budget_ -= costs_.guess_time(batch, 1, common_only);
      return {1, false};
    }
  }
  if (depth > 0) budget_ -= costs_.head_time(batch, depth, common_only);
  return {depth, depth > 0};
}

// Each depth is a program of its own, and from 3 on its neighbours are nearly as good, so even ones are left out.
int64_t DraftPolicy::best_head_depth(std::span<const double> acceptances, int64_t most, bool common_only) const {
  const int64_t batch = std::ssize(acceptances);
  auto tokens = static_cast<double>(batch);
  double best_rate = kLeastGain * tokens / costs_.step_time(batch);
  int64_t best = 0;
  for (int64_t depth = 1; depth <= most; ++depth) {
    for (const double acceptance : acceptances) tokens += std::pow(acceptance, static_cast<double>(depth));
    const double rate = tokens / (costs_.step_time(batch) + costs_.head_time(batch, depth, common_only));
    if (rate <= best_rate || (depth > 2 && depth % 2 == 0 && depth < most)) continue;
    best_rate = rate;
    best = depth;
  }
  return best;
}

// The depth that gives the whole batch the most tokens a second. Depths of 1, 3 and 7 keep the shapes of steps few.
int64_t DraftPolicy::best_depth(double acceptance, int64_t running) const {
  auto tokens = static_cast<double>(running);
  double best_rate = kLeastGain * tokens / costs_.step_time(running);
  int64_t best = 0;
  double all_right = 1;
  for (int64_t depth = 1, most = affordable(running, std::min(most_, kMaxDraftRows / running)); depth <= most;
       ++depth) {
    all_right *= acceptance;
    tokens += all_right;
    const double rate = tokens / (costs_.step_time(running, depth) + costs_.wait_time());
    if ((depth & (depth + 1)) != 0 || rate <= best_rate) continue;
    best_rate = rate;
    best = depth;
  }
  return best;
}

}  // namespace bitmill
