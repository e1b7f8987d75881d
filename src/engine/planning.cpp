// Who gets rows in the next step: first come, first served. When the cache is full, the newest request gives up its
// pages and waits; the oldest always fits alone, so something always finishes.
#include <algorithm>

#include "engine/scheduler.h"

namespace bitmill {
namespace {

// A step with this many prompt rows is about as efficient as any, so a further prompt would only delay its tokens.
constexpr int64_t kEnoughPromptRows = 480;
// A recurrent network feeds again what it accepted of a guess that was partly wrong. Beyond this it catches up first.
constexpr int64_t kMostRowsBeforeGuesses = 8;

}  // namespace

// Penalties and guesses start from the last token, so the host must have seen it.
bool Scheduler::may_run_ahead() const {
  return device_->is_asynchronous() && std::ranges::none_of(running_, [&](const Sequence* s) {
           if (s->unseen == 0) return false;
           return s->rules.follow_answer() || !s->guesses.empty() ||
                  (guess_allowance(*s) > 0 && drafter_->is_promising(s->tokens));
         });
}

int64_t Scheduler::guess_allowance(const Sequence& s) const {
  const int64_t size = s.size() + s.unseen;
  if (!drafter_ || size == s.prompt_size || s.unfed() > kMostRowsBeforeGuesses) return 0;
  return std::min({draft_tokens_, kMaxDraftRows / std::ssize(running_), s.backoff.allowance(size), s.end - size - 1});
}

void Scheduler::make_guesses() {
  std::vector<Guess> guesses;
  for (Sequence* s : running_) {
    const int64_t most = s->unseen == 0 ? guess_allowance(*s) : 0;
    if (most > 0) guesses.push_back({s->tokens, s->request.sampling, most, &s->guesses});
  }
  if (!guesses.empty()) drafter_->guess(guesses, draws_.candidates);
}

void Scheduler::plan_step() {
  shares_.clear();
  if (drafter_) make_guesses();
  spare_rows_ = plan_.limits.rows - std::ssize(running_);
  const int64_t all_spare = spare_rows_;
  const int64_t preemptions = counts_.preemptions;
  for (size_t i = 0; i < running_.size();) {
    if (!running_[i]->wants_rows() || add_share(*running_[i])) {
      ++i;
    } else {
      preempt_newest();
    }
  }
  while (counts_.preemptions == preemptions && all_spare - spare_rows_ < kEnoughPromptRows && admit_next()) {
  }
}

bool Scheduler::add_share(Sequence& s) {
  const int64_t fed = s.lease.fed;
  int64_t rows = std::min({s.unfed(), 1 + spare_rows_, cache_.next_stop(s.lease) - fed});
  s.guesses.resize(rows < s.unfed() ? 0 : std::min<int64_t>(std::ssize(s.guesses), 1 + spare_rows_ - rows));
  if (!s.guesses.empty() && !cache_.reserve(s.lease, fed + rows + std::ssize(s.guesses), true)) s.guesses.clear();
  if (s.guesses.empty() && !cache_.reserve(s.lease, fed + rows, false)) return false;
  rows += std::ssize(s.guesses);
  spare_rows_ -= rows - 1;
  shares_.push_back({&s, rows});
  return true;
}

bool Scheduler::admit_next() {
  if (waiting_.empty() || spare_rows_ == 0 || std::ssize(running_) == plan_.limits.sequences) return false;
  Sequence& s = *waiting_.front();
  if (s.unseen > 0) return false;
  const PrefixCache::Match match = cache_.find(s.tokens);
  // Without a page for each answer to grow into, the newcomer would soon be preempted.
  const int64_t growing = std::ranges::count_if(
      running_, [](const Sequence* other) { return std::ssize(other->lease.pages) < pages_for(other->end - 1); });
  if (!cache_.has_room(match, s.size(), plan_.limits.rows, growing) || would_gain_by_waiting(s, match.length)) {
    return false;
  }
  s.lease = cache_.open(match, s.size(), s.request.stable_tokens != 0);
  if (!s.cached_tokens) {
    s.cached_tokens = match.length;
    counts_.prompt_tokens += s.prompt_size;
    counts_.cached_tokens += match.length;
  }
  waiting_.pop_front();
  running_.push_back(&s);
  --spare_rows_;
  const bool added = add_share(s);
  invariant(added, "a request that is admitted has room for its first step");
  return true;
}

// Whether an earlier request is about to compute more of the same prefix than the cache has now.
bool Scheduler::would_gain_by_waiting(const Sequence& s, int64_t cached) const {
  const std::span<const int32_t> reusable = std::span(s.tokens).first(s.size() - 1);
  return std::ranges::any_of(running_, [&](const Sequence* other) {
    if (other->lease.fed >= other->prompt_size) return false;
    const int64_t shared = std::ranges::mismatch(reusable, other->tokens).in1 - reusable.begin();
    return shared / kPageTokens * kPageTokens > std::max(cached, other->lease.fed);
  });
}

// Its pages stay cached for as long as they can, so it may have little to compute again.
void Scheduler::preempt_newest() {
  invariant(running_.size() > 1, "one sequence alone always fits");
  Sequence& s = *running_.back();
  running_.pop_back();
  s.guesses.clear();
  cache_.close(s.lease, s.tokens);
  waiting_.push_front(&s);
  ++counts_.preemptions;
}

}  // namespace bitmill
