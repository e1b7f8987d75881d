// The time of a step comes from a formula, not from a clock: which rows share a step decides the last bits of the
// logits, and a seed must give the same text from run to run.
#include "engine/draft_policy.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace bitmill {
namespace {

constexpr int kMostMisses = 5;  // the pause doubles up to 2^this tokens
constexpr int64_t kDraftModelTokens = 4;
constexpr int64_t kMostAutoTokens = 7;
constexpr double kFading = 0.9;       // of a trial's weight, with each later one
constexpr double kHeadFading = 0.97;  // a head's luck changes more slowly
constexpr double kGoodHead = 0.85;    // an acceptance; where even this would not pay, there is nothing to find out
constexpr double kMostTokensToProbe = 16;
constexpr double kHeadLaunches = 1.3;  // a guess's kernels are short, and so take longer than their weights say
constexpr double kKeptState = 0.02;    // of a step, to store a recurrent network's state after a guess
constexpr double kLeastGain = 1.05;    // that is worth the formula's errors
constexpr double kWaitForHost = 0.1;   // a GPU is idle for about this much of a step while the host guesses

int64_t most_tokens(const EngineOptions& options) {
  if (options.draft_tokens != kAutoDraftTokens) return options.draft_tokens;
  return options.draft != nullptr ? kDraftModelTokens : kMostAutoTokens;
}

}  // namespace

int64_t most_guesses(const EngineOptions& options) {
  const int64_t all = most_tokens(options) * options.slots;
  return options.assumed_acceptance ? all : std::min(all, kMaxDraftRows);
}

DraftPolicy::DraftPolicy(const Device& device, const Network& network, const StepCosts& costs,
                         const EngineOptions& options)
    : is_auto_(options.draft_tokens == kAutoDraftTokens && options.draft == nullptr),
      most_(most_tokens(options)),
      assumed_(options.assumed_acceptance),
      is_gpu_(device.is_asynchronous()),
      has_head_(uses_draft_head(network, options)),
      costs_(costs),
      is_recurrent_(!network.states.empty()) {}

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
                                             bool common_only) const {
  most = std::min(most, most_);
  if (is_auto_ || !assumed_) most = std::min(most, kMaxDraftRows / std::ssize(records));
  if (!is_auto_) return {most, most > 0};
  const double cost = (common_only ? costs_.common_guess : costs_.guess) * (is_gpu_ ? kHeadLaunches : 1);
  std::vector<double> acceptances;
  // Counting one more miss keeps a request's first guesses few.
  for (const Record* record : records) acceptances.push_back(record->hits / (record->trials + 1));
  if (const int64_t depth = best_head_depth(acceptances, most, cost); depth > 0) return {depth, true};

  Record& first = *records[0];
  if (length < first.probes_at) return {};
  first.probes_at = length + static_cast<int64_t>(std::min(first.trials, kMostTokensToProbe));
  std::ranges::fill(acceptances, kGoodHead);
  return {best_head_depth(acceptances, most, cost) > 0 ? 1 : 0, false};
}

// Each depth is a program of its own, and from 3 on its neighbours are nearly as good, so even ones are left out.
int64_t DraftPolicy::best_head_depth(std::span<const double> acceptances, int64_t most, double guess_cost) const {
  const auto batch = static_cast<double>(acceptances.size());
  double best_rate = kLeastGain * batch / step_time(batch);
  int64_t best = 0;
  double tokens = batch;
  for (int64_t depth = 1; depth <= most; ++depth) {
    const auto guesses = static_cast<double>(depth);
    for (const double acceptance : acceptances) tokens += std::pow(acceptance, guesses);
    const double rate = tokens / (step_time(batch, batch * guesses) + guesses * guess_cost * step_time(batch));
    if (rate <= best_rate || (depth > 2 && depth % 2 == 0 && depth < most)) continue;
    best_rate = rate;
    best = depth;
  }
  return best;
}

// The depth that gives the whole batch the most tokens a second. Depths of 1, 3 and 7 keep the shapes of steps few.
int64_t DraftPolicy::best_depth(double acceptance, int64_t running) const {
  const auto batch = static_cast<double>(running);
  double best_rate = kLeastGain * batch / step_time(batch);
  int64_t best = 0;
  double all_right = 1;
  double gained = 0;
  for (int64_t depth = 1; depth <= std::min(most_, kMaxDraftRows / running); ++depth) {
    all_right *= acceptance;
    gained += all_right;
    if ((depth & (depth + 1)) != 0) continue;
    const double time = step_time(batch, static_cast<double>(depth)) + (is_gpu_ ? kWaitForHost : 0);
    if ((batch + gained) / time <= best_rate) continue;
    best_rate = (batch + gained) / time;
    best = depth;
  }
  return best;
}

// In steps of one row. For a GPU these fit an H200's batches of 1 to 128 rows. A CPU's row costs what it does in a
// prompt on two cores; with more it is cheaper. Each row of a network with experts brings more weights to read.
double DraftPolicy::step_time(double rows, double guesses) const {
  rows += guesses;
  const double states = is_recurrent_ ? kKeptState * guesses : 0;
  if (!is_gpu_) return 1 + (costs_.has_experts ? 0.6 : 0.3) * (rows - 1) + states;
  if (costs_.has_experts) return std::pow(rows, 0.6) + states;
  return (rows > 1 ? 1.2 + rows / 50 : 1) + states;
}

}  // namespace bitmill
