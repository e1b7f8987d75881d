// On a device that works in the background the scheduler stays one step ahead of the tokens that it has seen, so the
// device never waits for the host. The price is one wasted row when a sequence draws an end token.
#include "engine/scheduler.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace bitmill {
namespace {

constexpr int64_t kScoreBytes = 256 << 20;  // of logits in one step of `score`

Segment segment_of(const Lease& lease, std::span<const int32_t> tokens) {
  const int64_t pages = pages_for(lease.fed + std::ssize(tokens));
  return {.tokens = tokens,
          .position = lease.fed,
          .pages = std::span(lease.pages).first(pages),
          .window_pages = std::span(lease.window_pages).first(lease.window_pages.empty() ? 0 : pages),
          .state_slots = {lease.state >= 0 ? lease.state : lease.next_state, lease.next_state}};
}

}  // namespace

Scheduler::Scheduler(Device& device, const Network& network, const NetworkPlan& plan, const EngineOptions& options,
                     std::unique_ptr<Drafter> drafter)
    : device_(&device),
      vocab_(network.vocab),
      plan_(plan),
      draft_tokens_(options.draft_tokens),
      pool_(device, network, options.kv_type, plan.pool),
      executor_(device, network, pool_, plan.limits, options.deterministic),
      // A lone sequence with no cache to spare keeps only its own past, so a host touches no more memory than that.
      cache_(plan.pool, network.window(), plan.limits.sequences == 1 && plan.pool.pages == plan.limits.pages),
      drafter_(std::move(drafter)),
      draws_{.candidates = network.vocab} {}

Scheduler::~Scheduler() {
  try {
    device_->synchronize({});  // a step that was queued ahead may still be using the memory
  } catch (const Error&) {     // NOLINT(bugprone-empty-catch): nobody is waiting for that step's result
  }
}

void Scheduler::limit_vocabulary(int64_t size) { draws_.candidates = std::clamp<int64_t>(size, 1, vocab_); }

void Scheduler::warm_up() {
  if (!device_->is_asynchronous()) return;
  executor_.warm_up(draws_.candidates, plan_.pool.window_pages > 0);
  if (drafter_) drafter_->warm_up(draws_.candidates);
}

RequestId Scheduler::submit(Request request) {
  Sequence s{.id = ++last_id_, .rules = LogitRules(request), .tokens = std::exchange(request.prompt, {})};
  s.prompt_size = s.size();
  s.end = s.size() + std::min(request.max_tokens, plan_.context - s.size());
  s.request = std::move(request);
  waiting_.push_back(&sequences_.emplace(last_id_, std::move(s)).first->second);
  return last_id_;
}

void Scheduler::cancel(RequestId id) {
  const auto found = sequences_.find(id);
  if (found == sequences_.end()) return;
  Sequence& s = found->second;
  cache_.close(s.lease, s.tokens);
  if (std::erase(running_, &s) == 0) std::erase(waiting_, &s);
  sequences_.erase(found);
}

EngineStats Scheduler::stats() const {
  EngineStats stats = counts_;
  stats.waiting = std::ssize(waiting_);
  stats.running = std::ssize(running_);
  stats.pages = cache_.pages().size();
  stats.pages_in_use = cache_.pages().held();
  stats.pages_cached = cache_.pages().cached();
  stats.pages_free = stats.pages - stats.pages_in_use - stats.pages_cached;
  return stats;
}

std::span<const Drawn> Scheduler::step() try {
  drawn_.clear();
  while ((queued_.empty() || (queued_.size() < Executor::kMaxQueued && may_run_ahead())) && queue_step()) {
  }
  if (!queued_.empty()) collect_step();
  return drawn_;
} catch (...) {
  reset();
  throw;
}

void Scheduler::reset() {
  executor_.abandon();
  queued_.clear();
  running_.clear();
  waiting_.clear();
  sequences_.clear();
  cache_.clear();
}

bool Scheduler::queue_step() {
  plan_step();
  if (shares_.empty()) return false;
  segments_.clear();
  draws_.clear();
  std::vector<AwaitedDraw> awaited;
  awaited.reserve(shares_.size());
  for (const bool single : {true, false}) {  // attention has a faster kernel for the leading single rows
    for (const auto& [s, rows] : shares_) {
      if ((rows == 1) == single) add_segment(*s, rows, awaited);
    }
  }
  executor_.queue(segments_, draws_);
  // Only now, since the segments point into the leases, and nothing that this step reads may be reused within it.
  for (const auto& [s, rows] : shares_) {
    if (!s->guesses.empty()) continue;
    cache_.advance(s->lease, s->lease.fed + rows);
    cache_.publish(s->lease, s->tokens);
  }
  queued_.push_back(std::move(awaited));
  ++counts_.steps;
  return true;
}

void Scheduler::add_segment(Sequence& s, int64_t rows, std::vector<AwaitedDraw>& awaited) {
  const int64_t fed = s.lease.fed;
  if (fed == s.size()) {
    s.checked.assign(1, s.last_draw);
  } else if (!s.guesses.empty()) {
    s.checked.assign(s.tokens.begin() + fed, s.tokens.end());
    s.checked.insert(s.checked.end(), s.guesses.begin(), s.guesses.end());
  }
  const bool all_known = fed + rows <= s.size();
  segments_.push_back(segment_of(s.lease, all_known ? std::span(s.tokens).subspan(fed, rows) : std::span(s.checked)));
  if (fed + rows < s.size()) return;

  const int64_t guesses = std::ssize(s.guesses);
  const int64_t position = fed + rows - guesses;
  segments_.back().logit_rows = 1 + guesses;
  awaited.push_back({s.id, draws_.rows()});
  s.last_draw = -1 - static_cast<int32_t>(draws_.rows());
  ++s.unseen;
  draws_.add(s.request.sampling.at(position), s.rules.changes(), s.request.logprobs);
  if (guesses == 0) return;
  LogitRules rules = s.rules;
  for (int64_t i = 0; i < guesses; ++i) {
    rules.add_to_answer(s.guesses[i]);
    draws_.add(s.request.sampling.at(position + 1 + i), rules.changes(), s.request.logprobs);
  }
}

void Scheduler::collect_step() {
  const StepResult result = executor_.collect();
  for (const auto& [request, row] : queued_.front()) {
    if (const auto found = sequences_.find(request); found != sequences_.end()) collect(found->second, result, row);
  }
  queued_.pop_front();
}

// Each row is drawn just as it would be without guesses, and counts if all the guesses before it were those draws.
void Scheduler::collect(Sequence& s, const StepResult& result, int64_t row) {
  --s.unseen;
  const int64_t guesses = std::ssize(s.guesses);
  int64_t accepted = 0;
  for (;; ++accepted, ++row) {
    const int32_t token = result.token(row);
    s.tokens.push_back(token);
    s.rules.add_to_answer(token);
    Drawn& drawn =
        drawn_.emplace_back(Drawn{.request = s.id, .token = token, .cached_tokens = s.cached_tokens.value_or(0)});
    if (s.request.logprobs) result.read_logprobs(row, *s.request.logprobs, drawn);
    if (s.size() == s.end) {
      drawn.finish = s.end - s.prompt_size == s.request.max_tokens ? Finish::max_tokens : Finish::context_full;
    }
    if (std::ranges::count(s.request.end_tokens, token) > 0) drawn.finish = Finish::end_token;
    if (drawn.finish != Finish::not_yet || accepted == guesses || token != s.guesses[accepted]) break;
  }
  counts_.generated_tokens += 1 + accepted;
  if (guesses > 0) {
    counts_.drafted_tokens += guesses;
    counts_.accepted_tokens += accepted;
    s.backoff.record(s.size(), guesses, accepted);
    s.guesses.clear();
    cache_.advance(s.lease, s.size() - 1, accepted == guesses);
  }
  if (drawn_.back().finish != Finish::not_yet) return cancel(s.id);
  cache_.publish(s.lease, s.tokens);
}

void Scheduler::score(std::span<const int32_t> tokens, int64_t chunk, const Engine::LogitSink& sink) try {
  chunk = std::min({chunk, plan_.limits.rows, std::max<int64_t>(kScoreBytes / (vocab_ * size_of(DType::f32)), 1)});
  Lease lease = cache_.open({}, std::ssize(tokens), false);
  std::vector<float> logits;
  for (int64_t position = 0; position < std::ssize(tokens); position = lease.fed) {
    const int64_t rows = std::min(chunk, std::ssize(tokens) - position);
    const bool reserved = cache_.reserve(lease, position + rows, false);
    invariant(reserved, "one sequence alone always fits");
    Segment segment = segment_of(lease, tokens.subspan(position, rows));
    segment.logit_rows = rows;
    executor_.compute_logits({&segment, 1}, logits);
    cache_.advance(lease, position + rows);
    sink(position, logits);
  }
  cache_.close(lease, {});
} catch (...) {
  cache_.clear();
  throw;
}

}  // namespace bitmill
