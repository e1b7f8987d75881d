// Which guesses a step checks, and how many of them were right. A step with rows of a prompt has none: there a row is
// not nearly free, and the kernels for prompts keep no state in between.
#include <algorithm>
#include <array>
#include <utility>

#include "engine/scheduler.h"
#include "models/draft_head.h"

namespace bitmill {
namespace {

// The head keeps to the common tokens while at most one in 16 of a text's last 128 is another. That is about where the
// guesses that it must then miss cost as much as it saves.
constexpr int64_t kRecentTokens = 128;
constexpr int64_t kTokensPerRare = 16;

}  // namespace

bool Scheduler::may_run_ahead() const {
  if (network_->host_inputs.width > 0) return false;
  return device_->is_asynchronous() && std::ranges::none_of(running_, [&](const Sequence* s) {
           if (s->unseen == 0) return false;
           // A head's guesses hold up nothing, unless the answer may have ended with them.
           if (plan_.limits.drafts) return s->lease.unsure > 0 && s->lease.fed + s->lease.unsure >= s->end - 1;
           // The host's start from the last token, so it must have seen that.
           return s->lease.unsure > 0 ||
                  (guess_allowance(*s) > 0 && (policy_.pretends() || drafter_->is_promising(s->text.tokens())));
         });
}

int64_t Scheduler::guess_allowance(const Sequence& s) const {
  if (!drafter_ || !s.is_decoding()) return 0;
  return std::min(policy_.depth(s.record, s.size() + s.unseen, std::ssize(running_)), s.room_for_guesses());
}

void Scheduler::plan_guesses() {
  drafts_.count = 0;
  drafts_.checked = drafts_.rests = false;
  if (shares_.empty()) return;
  // A guess may be what gave NaN, so a second try has none.
  const auto may_guess = [](const Share& share) {
    return share.sequence->is_decoding() && !share.sequence->is_isolated;
  };
  if (!std::ranges::all_of(shares_, may_guess)) return;
  const int64_t states = network_->states.empty() ? INT64_MAX : plan_.pool.guess_states;
  const int64_t most = std::min({spare_rows_, spare_draws_, states});
  const int64_t batch = std::ssize(shares_);
  drafts_.rests = policy_.begin_step(batch);
  if (plan_.limits.drafts && !drafts_.rests) plan_head_guesses(most / batch);
  if (!drafter_) return;
  const bool has_waited = queued_.empty() && network_->host_inputs.width == 0;  // with such inputs it always does
  policy_.charge_host(batch, plan_host_guesses(policy_.affordable(batch, most)), has_waited);
}

bool Scheduler::reserve_guesses(Sequence& s, int64_t count) {
  return cache_.reserve_guesses(s.lease, s.lease.fed + s.lease.unsure + 1 + count, count);
}

int64_t Scheduler::plan_host_guesses(int64_t most) {
  std::vector<Guess> guesses;
  for (const Share& share : shares_) {
    Sequence& s = *share.sequence;
    const int64_t count = s.unseen == 0 ? std::min(guess_allowance(s), most) : 0;
    if (count > 0) guesses.push_back({s.text.tokens(), s.request.sampling, count, &s.guesses, s.text.scope()});
  }
  if (guesses.empty()) return 0;
  drafter_->guess(guesses, draws_.candidates);
  for (const Guess& guess : guesses) {
    if (policy_.pretends()) guess.tokens->resize(guess.most, guess.text.back());
  }
  int64_t planned = 0;
  for (Share& share : shares_) {
    Sequence& s = *share.sequence;
    const int64_t count = std::min<int64_t>(std::ssize(s.guesses), most - planned);
    share.guesses = count > 0 && reserve_guesses(s, count) ? count : 0;
    s.guesses.resize(share.guesses);
    planned += share.guesses;
  }
  return planned;
}

// Every sequence gets as many, so that few shapes of step come up.
void Scheduler::plan_head_guesses(int64_t most) {
  std::vector<DraftPolicy::Record*> records;
  for (const Share& share : shares_) {
    Sequence& s = *share.sequence;
    if (s.last_step != counts_.steps) return;  // the features of its last draw are gone
    most = std::min(most, s.room_for_guesses());
    records.push_back(&s.record);
  }
  if (most < 1 || std::ssize(shares_) > kMaxDraftRows) return;
  int64_t recent = 0;
  int64_t rare = 0;
  for (const Share& share : shares_) {
    const int64_t count = std::min(share.sequence->size(), kRecentTokens);
    recent += count;
    rare += std::ranges::count_if(share.sequence->text.tokens().last(count),
                                  [&](int32_t token) { return token >= network_->draft_head->common_tokens; });
  }
  drafts_.common_only = policy_.pretends() || rare * kTokensPerRare <= recent;
  drafts_.assumes = policy_.pretends();
  const auto [count, checked] = policy_.plan_head(records, shares_[0].sequence->size(), most, drafts_.common_only);
  for (const Share& share : shares_) {
    if (checked && !reserve_guesses(*share.sequence, count)) return;
  }
  drafts_.count = count;
  drafts_.checked = checked;
  for (Share& share : shares_) share.guesses = checked ? count : 0;
}

void Scheduler::read_guesses(Sequence& s, const QueuedStep& step, const Awaited& awaited, const StepResult& result) {
  s.guesses.clear();
  for (int64_t j = 0; j < step.drafts; ++j) {
    s.guesses.push_back(result.guess(j * std::ssize(step.awaited) + (&awaited - step.awaited.data())));
  }
}

// By the rule of `Accept`, so the device has come to the same count.
int64_t Scheduler::settle_guesses(Sequence& s, const Awaited& awaited, const StepResult& result, int64_t row) {
  int64_t right = 0;
  for (; right < std::ssize(s.guesses); ++right) {
    const int32_t guess = s.guesses[right];
    if (std::ranges::count(s.request.end_tokens, guess) > 0) break;
    if (policy_.pretends() ? right >= awaited.assumed : guess != result.token(row + right)) break;
  }
  if (!s.guesses.empty()) policy_.update(s.record, s.size() + right + 1, std::ssize(s.guesses), right);
  if (awaited.guesses == 0) return 0;
  counts_.drafted_tokens += awaited.guesses;
  counts_.accepted_tokens += right;
  if (s.lease.unsure > 0) cache_.settle(s.lease, awaited.guesses, right, s.unseen == 0);  // else it was preempted
  if (s.unseen == 0) s.last_draw += static_cast<int32_t>(right);
  for (QueuedStep& step : queued_) {
    for (Awaited& later : step.awaited) later.place += later.request == s.id ? right : 0;
  }
  return right;
}

void Scheduler::measure_guess(Sequence& s, int32_t drawn) {
  std::vector<int32_t> guess;
  drafter_->guess(std::array{Guess{s.text.tokens(), {}, 1, &guess}}, draws_.candidates);
  if (policy_.pretends()) return policy_.update(s.record, s.size(), 1, policy_.assume(1));
  if (!guess.empty()) policy_.update(s.record, s.size(), 1, guess[0] == drawn ? 1 : 0);
}

}  // namespace bitmill
