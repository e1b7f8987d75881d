// Turns the draws of a step into the tokens of requests.
#include <algorithm>
#include <limits>
#include <utility>

#include "engine/scheduler.h"

namespace bitmill {

void Scheduler::collect_step() {
  const StepResult result = executor_.collect();
  const QueuedStep step = std::move(queued_.front());
  queued_.pop_front();
  const int64_t accepted = counts_.accepted_tokens;
  int64_t row = 0;
  for (const Awaited& awaited : step.awaited) {
    const auto found = sequences_.find(awaited.request);
    if (found != sequences_.end()) {
      if (step.drafts > 0) read_guesses(found->second, step, awaited, result);
      collect(found->second, awaited, result, row);
    }
    row += awaited.rows;
  }
  if (std::ranges::any_of(step.awaited, [](const Awaited& each) { return each.guesses > 0; })) {
    policy_.credit(std::ssize(step.awaited), counts_.accepted_tokens - accepted);
  }
}

// Each row is drawn just as it would be without guesses, and counts if all the guesses before it were those draws.
void Scheduler::collect(Sequence& s, const Awaited& awaited, const StepResult& result, int64_t row) {
  --s.unseen;
  const int64_t right = settle_guesses(s, awaited, result, row);
  const std::vector<int32_t> guesses = std::exchange(s.guesses, {});
  for (int64_t i = 0; i < awaited.rows - awaited.guesses + right; ++i) {
    const int64_t place = awaited.place + i;
    if (!result.is_finite(row + i) && !s.is_isolated) return retry_alone(s, place);
    Drawn& drawn = drawn_.emplace_back(read_draw(s, place, result, row + i));
    if (drawn.failed()) return cancel(s.id);
    if (drawn.of_prompt) continue;
    if (i < right) drawn.token = guesses[i];  // it is that already, unless the policy pretends
    if (guesses.empty() && policy_.measures_idle(std::ssize(running_))) measure_guess(s, drawn.token);
    s.text.push(drawn.token);
    ++counts_.generated_tokens;
    if (drawn.finish != Finish::not_yet) return cancel(s.id);
    s.rules.push(drawn.token);
  }
  cache_.publish(s.lease, s.text);
}

Drawn Scheduler::read_draw(const Sequence& s, int64_t place, const StepResult& result, int64_t row) const {
  Drawn drawn{.request = s.id, .cached_tokens = s.cached_tokens.value_or(0)};
  if (!result.is_finite(row) || place == s.dead_end) {
    drawn.finish = result.is_finite(row) ? Finish::no_token_left : Finish::not_finite;
    return drawn;
  }
  drawn.token = result.token(row);
  if (s.request.logprobs) result.read_logprobs(row, *s.request.logprobs, drawn);
  if (place < s.prompt_size) {
    drawn.of_prompt = true;
    drawn.token = s.text.tokens()[place];
    if (drawn.token >= draws_.candidates) drawn.logprob = -std::numeric_limits<float>::infinity();
  } else if (std::ranges::count(s.request.end_tokens, drawn.token) > 0) {
    drawn.finish = Finish::end_token;
  } else if (place + 1 == s.end) {
    drawn.finish = s.end - s.prompt_size == s.request.max_tokens ? Finish::max_tokens : Finish::context_full;
  }
  return drawn;
}

// Attention multiplies the values that a row may not see by zero, so one NaN can spoil the earlier rows of its step
// too. The fault may thus lie in pages that another request left, even one that was cancelled before it drew. So all of
// this sequence's pages are withdrawn, and it starts again with none but its own. If it fails then, the fault is its.
void Scheduler::retry_alone(Sequence& s, int64_t place) {
  cache_.close(s.lease, s.text);
  cache_.hide(s.text);
  s.text.isolate(s.id);
  s.is_isolated = true;
  s.scored = std::min(place, s.prompt_size);
  s.unseen = 0;
  for (QueuedStep& step : queued_) {
    for (Awaited& awaited : step.awaited) {
      if (awaited.request == s.id) awaited.request = 0;
    }
  }
  if (std::erase(running_, &s) > 0) waiting_.push_front(&s);
}

}  // namespace bitmill
