// The time of a step comes from a formula, not from a clock: which rows share a step decides the last bits of the
// logits, and a seed must give the same text from run to run.
#include "engine/draft_policy.h"

#include <algorithm>
#include <cmath>

namespace bitmill {
namespace {

constexpr int kMostMisses = 5;  // the pause doubles up to 2^this tokens
constexpr int64_t kDraftModelTokens = 4;
constexpr int64_t kMostAutoTokens = 7;
constexpr double kFading = 0.9;       // of a trial's weight, with each later one
constexpr double kLeastGain = 1.05;   // that is worth the formula's errors
constexpr double kWaitForHost = 0.1;  // a GPU is idle for about this much of a step while the host guesses

int64_t most_tokens(const EngineOptions& options) {
  if (options.draft_tokens != kAutoDraftTokens) return options.draft_tokens;
  return options.draft != nullptr ? kDraftModelTokens : kMostAutoTokens;
}

}  // namespace

int64_t most_guesses(const EngineOptions& options) {
  const int64_t all = most_tokens(options) * options.slots;
  return options.assumed_acceptance ? all : std::min(all, kMaxDraftRows);
}

DraftPolicy::DraftPolicy(const Device& device, const Network& network, bool has_experts, const EngineOptions& options)
    : is_auto_(options.draft_tokens == kAutoDraftTokens && options.draft == nullptr),
      most_(most_tokens(options)),
      assumed_(options.assumed_acceptance),
      is_gpu_(device.is_asynchronous()),
      has_experts_(has_experts),
      is_recurrent_(!network.states.empty()) {}

int64_t DraftPolicy::depth(const Record& record, int64_t length, int64_t running) const {
  if (is_auto_) return best_depth(record.hits / record.trials, running);
  if (assumed_) return most_;
  return length < record.resumes_at ? 0 : std::min({most_, record.allowance, kMaxDraftRows / running});
}

void DraftPolicy::update(Record& record, int64_t length, int64_t guessed, int64_t accepted) {
  const int64_t further = accepted == guessed ? 2 * record.allowance : std::max(accepted + 1, guessed / 2);
  record.allowance = std::min(further, kMaxDraftTokens);
  record.misses = accepted > 0 ? 0 : std::min(record.misses + 1, kMostMisses);
  record.resumes_at = length + (int64_t{1} << record.misses) - 2;
  for (int64_t i = 0; i < std::min(accepted + 1, guessed); ++i) {  // nothing is known of those after a wrong one
    record.hits = record.hits * kFading + (i < accepted ? 1 : 0);
    record.trials = record.trials * kFading + 1;
  }
}

bool DraftPolicy::is_right(int32_t guess, int32_t drawn) {
  return assumed_ ? static_cast<double>(coin_()) * 0x1p-32 < *assumed_ : guess == drawn;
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
    const double fed_again = is_recurrent_ ? (1 - all_right) * (1 + gained) : 0;
    const double time = step_time(batch + static_cast<double>(depth) + fed_again) + (is_gpu_ ? kWaitForHost : 0);
    if ((batch + gained) / time <= best_rate) continue;
    best_rate = (batch + gained) / time;
    best = depth;
  }
  return best;
}

// In steps of one row. For a GPU these fit an H200's batches of 1 to 128 rows. A CPU's row costs what it does in a
// prompt on two cores; with more it is cheaper. Each row of a network with experts brings more weights to read.
double DraftPolicy::step_time(double rows) const {
  if (!is_gpu_) return 1 + (has_experts_ ? 0.6 : 0.3) * (rows - 1);
  if (has_experts_) return std::pow(rows, 0.6);
  return rows > 1 ? 1.25 + rows / 40 : 1;
}

}  // namespace bitmill
