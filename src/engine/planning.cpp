// Who gets rows in the next step: first come, first served. When the cache is full, the newest request gives up its
// pages and waits; the oldest always fits alone, so something always finishes.
#include <algorithm>

#include "engine/scheduler.h"

namespace bitmill {
namespace {

// A step with this many prompt rows is about as efficient as any, so a further prompt would only delay its tokens.
constexpr int64_t kEnoughPromptRows = 480;
// While answers are running, a step takes a quarter of the prompt rows that it could, so that they keep flowing. On a
// GPU that is still enough to be efficient. The step's size is rounded to whole blocks of a matmul.
constexpr int64_t kFewestPromptRows = 128;
int64_t rows_beside_answers(int64_t preferred_rows, int64_t running) {
  const int64_t prompt_rows = std::max(preferred_rows / 4, kFewestPromptRows);
  const int64_t block = prompt_rows / 4;
  return (running + prompt_rows + block / 2) / block * block;
}

// A chat template often renders the end of a prompt differently once the answer follows it.
constexpr int64_t kUnstableTail = 8;

}  // namespace

void Scheduler::plan_step() {
  shares_.clear();
  const int64_t running = std::ssize(running_);
  const bool answering =
      std::ranges::any_of(running_, [](const Sequence* s) { return s->is_answering() && s->wants_rows(); });
  const int64_t rows = answering ? rows_beside_answers(device_->preferred_step_rows(), running) : INT64_MAX;
  spare_rows_ = std::min(rows, plan_.limits.rows) - running;
  withheld_rows_ = plan_.limits.rows - running - spare_rows_;
  spare_draws_ = plan_.limits.draws - running;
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
  plan_guesses();
}

bool Scheduler::add_share(Sequence& s) {
  const int64_t fed = s.lease.fed;
  const int64_t most_scored = s.scored < s.prompt_size ? 1 + spare_draws_ : INT64_MAX;
  int64_t rows = std::min({s.unfed(), 1 + spare_rows_, most_scored, cache_.next_stop(s.lease) - fed});
  if (network_->joint_spans) rows = keep_spans_whole(s, rows);
  if (rows == 0) return true;
  if (!cache_.reserve(s.lease, fed + s.lease.unsure + rows)) return false;
  if (s.scored < s.prompt_size) spare_draws_ -= rows - 1;
  spare_rows_ -= rows - 1;
  shares_.push_back({&s, rows});
  return true;
}

// A step may start within such a span, whose cached rows have seen all of it, but must not end there. It stops before
// the span, or takes the rest of it. That may have to wait for a later step, which is what 0 says.
int64_t Scheduler::keep_spans_whole(const Sequence& s, int64_t rows) {
  const int64_t fed = s.lease.fed;
  const auto [first, end] = s.text.span_around(fed + rows);
  if (first == fed + rows) return rows;
  if (first > fed) return first - fed;
  const int64_t more = end - fed - rows;
  if (more > withheld_rows_) return 0;
  withheld_rows_ -= more;
  spare_rows_ += more;
  return rows + more;
}

bool Scheduler::admit_next() {
  if (waiting_.empty() || std::ssize(running_) == plan_.limits.sequences) return false;
  if (spare_rows_ == 0 || spare_draws_ == 0) return false;
  Sequence& s = *waiting_.front();
  if (s.unseen > 0) return false;
  // Rows whose logits are wanted must be fed.
  const PrefixCache::Match match = cache_.find(s.text, (s.scored < s.prompt_size ? s.scored : s.size()) - 1);
  // Without a page for each answer to grow into, the newcomer would soon be preempted.
  const int64_t growing = std::ranges::count_if(
      running_, [](const Sequence* other) { return std::ssize(other->lease.pages) < pages_for(other->end - 1); });
  if (!cache_.has_room(match, s.size(), plan_.limits.rows, growing) || would_gain_by_waiting(s, match.length)) {
    return false;
  }
  const int64_t stable = s.request.stable_tokens.value_or(s.prompt_size - kUnstableTail);
  s.lease = cache_.open(match, s.size(), std::clamp<int64_t>(stable, 0, s.prompt_size));
  if (!s.cached_tokens) {
    s.cached_tokens = match.length;
    counts_.prompt_tokens += s.prompt_size;
    counts_.cached_tokens += match.length;
  }
  waiting_.pop_front();
  running_.push_back(&s);
  --spare_rows_;
  --spare_draws_;
  const bool added = add_share(s);
  invariant(added, "a request that is admitted has room for its first step");
  return true;
}

// Whether an earlier request is about to compute more of the same prefix than the cache has now.
bool Scheduler::would_gain_by_waiting(const Sequence& s, int64_t cached) const {
  const std::span<const RowKey> reusable = s.text.keys().first(s.size() - 1);
  return s.scored == s.prompt_size && std::ranges::any_of(running_, [&](const Sequence* other) {
           if (other->lease.fed >= other->prompt_size || other->text.scope() != s.text.scope()) return false;
           const int64_t shared = std::ranges::mismatch(reusable, other->text.keys()).in1 - reusable.begin();
           const int64_t stop = cache_.next_stop(other->lease);
           const int64_t useful = shared >= kPageTokens && stop <= shared ? stop : whole_pages(shared);
           return useful > std::max(cached, other->lease.fed);
         });
}

// Its pages stay cached for as long as they can, so it may have little to compute again.
void Scheduler::preempt_newest() {
  invariant(running_.size() > 1, "one sequence alone always fits");
  Sequence& s = *running_.back();
  running_.pop_back();
  cache_.close(s.lease, s.text);
  waiting_.push_front(&s);
  ++counts_.preemptions;
}

}  // namespace bitmill
