// On a device that works in the background the scheduler stays one step ahead of the tokens that it has seen, so the
// device never waits for the host. The price is one wasted row when a sequence draws an end token. Draws
// that depend on the last token, through a penalty or a mask, are queued apart, once it is known: the device is then
// still busy with their logits.
#include "engine/scheduler.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace bitmill {
namespace {

constexpr int64_t kScoreBytes = 256 << 20;  // of logits in one step of `score`
constexpr float kCertain = 1e30F;           // a bias that no other logit can beat

Segment segment_of(const Lease& lease, std::span<const int32_t> tokens) {
  const int64_t pages = pages_for(lease.fed + std::ssize(tokens));
  return {.tokens = tokens,
          .first_slot = lease.fed,
          .pages = std::span(lease.pages).first(pages),
          .window_pages = std::span(lease.window_pages).first(lease.window_pages.empty() ? 0 : pages),
          .state_slots = {lease.state >= 0 ? lease.state : lease.next_state, lease.next_state}};
}

}  // namespace

Scheduler::Scheduler(Device& device, const Network& network, const NetworkPlan& plan, const EngineOptions& options,
                     std::unique_ptr<Drafter> drafter)
    : device_(&device),
      network_(&network),
      plan_(plan),
      pool_(device, network, options.kv_type, plan.pool),
      executor_(device, network, pool_, plan.limits, options.deterministic),
      // A lone sequence with no cache to spare keeps only its own past, so a host touches no more memory than that.
      cache_(plan.pool, network.window(), plan.limits.sequences == 1 && plan.pool.pages == plan.limits.pages),
      drafter_(std::move(drafter)),
      policy_(device, network, executor_.has_experts(), options) {
  draws_.candidates = network.vocab;
}

Scheduler::~Scheduler() {
  try {
    device_->synchronize({});  // a step that was queued ahead may still be using the memory
  } catch (const Error&) {     // NOLINT(bugprone-empty-catch): nobody is waiting for that step's result
  }
}

void Scheduler::limit_vocabulary(int64_t size) { draws_.candidates = std::clamp<int64_t>(size, 1, network_->vocab); }

void Scheduler::warm_up() {
  if (!device_->is_asynchronous()) return;
  executor_.warm_up(draws_.candidates, plan_.pool.window_pages > 0);
  if (drafter_) drafter_->warm_up(draws_.candidates);
}

RequestId Scheduler::submit(Request request) {
  Sequence s{.id = ++last_id_,
             .rules = LogitRules(request),
             .text = Transcript(std::exchange(request.prompt, {}), request.cache_scope,
                                std::exchange(request.embeddings, {}), network_->input_width())};
  s.prompt_size = s.size();
  s.scored = request.prompt_logprobs ? 1 : s.prompt_size;
  s.end = s.size() + std::min(request.max_tokens, plan_.context - s.size());
  s.request = std::move(request);
  waiting_.push_back(&sequences_.emplace(last_id_, std::move(s)).first->second);
  return last_id_;
}

void Scheduler::cancel(RequestId id) {
  const auto found = sequences_.find(id);
  if (found == sequences_.end()) return;
  Sequence& s = found->second;
  cache_.close(s.lease, s.text);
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

// The last token must be fed for its logits.
int64_t Scheduler::cached_tokens(const Transcript& text) const {
  return cache_.find(text, std::max<int64_t>(text.size() - 1, 0)).length;
}

std::span<const Drawn> Scheduler::step() try {
  drawn_.clear();
  while ((queued_.empty() || (queued_.size() < Executor::kMaxQueued && may_run_ahead())) && queue_step()) {
    queue_late_draws();
  }
  if (!queued_.empty()) collect_step();
  queue_late_draws();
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
  QueuedStep step;
  for (const bool single : {true, false}) {  // attention has a faster kernel for the leading single rows
    for (const auto& [s, rows] : shares_) {
      if ((rows == 1) == single) add_segment(*s, rows, step);
    }
  }
  queue_transfers();
  if (step.draws_later) {
    executor_.queue_logits(segments_);
  } else {
    describe_draws(step);
    executor_.queue(segments_, draws_);
  }
  // Only now, since the segments point into the leases, and nothing that this step reads may be reused within it.
  for (const auto& [s, rows] : shares_) {
    if (!s->guesses.empty()) continue;
    cache_.advance(s->lease, s->lease.fed + rows);
    cache_.publish(s->lease, s->text);
  }
  queued_.push_back(std::move(step));
  ++counts_.steps;
  return true;
}

void Scheduler::queue_transfers() {
  for (const Transfer& transfer : cache_.take_transfers()) pool_.transfer(transfer);
}

void Scheduler::add_segment(Sequence& s, int64_t rows, QueuedStep& step) {
  const int64_t fed = s.lease.fed;
  const int64_t end = fed + rows;
  if (fed == s.size()) {
    s.checked.assign(1, s.last_draw);
  } else if (!s.guesses.empty()) {
    s.checked.assign(s.text.tokens().begin() + fed, s.text.tokens().end());
    s.checked.insert(s.checked.end(), s.guesses.begin(), s.guesses.end());
  }
  Segment& segment = segments_.emplace_back(
      segment_of(s.lease, end <= s.size() ? s.text.tokens().subspan(fed, rows) : std::span<const int32_t>(s.checked)));
  segment.text = &s.text;

  // A row's logits draw the token after it.
  const int64_t place = s.scored < s.prompt_size ? s.scored : std::max(s.size(), fed + 1);
  if (place > end) return;
  segment.logit_rows = end + 1 - place;
  s.scored = std::min(end + 1, s.prompt_size);
  step.awaited.push_back({s.id, place, segment.logit_rows});
  step.rows += segment.logit_rows;
  step.draws_later |= s.rules.any() || s.request.logprobs.has_value();
  s.last_draw = -static_cast<int32_t>(step.rows);
  ++s.unseen;
}

void Scheduler::queue_late_draws() {
  if (queued_.empty() || !std::exchange(queued_.front().draws_later, false)) return;
  describe_draws(queued_.front());
  executor_.queue_draws(draws_);
}

void Scheduler::describe_draws(const QueuedStep& step) {
  draws_.clear();
  size_t rows = 0;
  for (const Awaited& awaited : step.awaited) {
    if (const auto found = sequences_.find(awaited.request); found != sequences_.end()) {
      describe_draws(found->second, awaited);
    }
    for (rows += awaited.rows; draws_.settings().size() < rows;) draws_.add({}, {});  // nobody will look at these
  }
}

// Stops after a guess that cannot be drawn, or that would end the answer.
void Scheduler::describe_draws(Sequence& s, const Awaited& awaited) {
  int64_t place = awaited.place;
  const int64_t end = place + awaited.rows;
  for (; place < std::min(end, s.prompt_size); ++place) {  // to get a prompt token's logprob, the draw is rigged
    draws_.add({}, s.request.logprobs);
    draws_.change(std::array{LogitChange{.token = s.text.tokens()[place], .addend = kCertain}});
  }
  s.dead_end = -1;
  int64_t pushed = 0;
  for (; place < end; ++place, ++pushed) {
    draws_.add(s.request.sampling.at(place), s.request.logprobs);
    const std::span<const uint32_t> mask = s.rules.apply(draws_);
    if (!allows_any(mask)) s.dead_end = place;
    if (place + 1 == end) break;
    const int32_t guess = s.guesses[pushed];
    if (!allows(mask, guess) || std::ranges::count(s.request.end_tokens, guess) > 0) break;
    s.rules.push(guess);
  }
  s.rules.pop(pushed);
}

void Scheduler::score(std::span<const int32_t> tokens, int64_t chunk, const Engine::LogitSink& sink) try {
  chunk =
      std::min({chunk, plan_.limits.rows, std::max<int64_t>(kScoreBytes / (network_->vocab * size_of(DType::f32)), 1)});
  Lease lease = cache_.open({}, std::ssize(tokens), 0);
  std::vector<float> logits;
  for (int64_t position = 0; position < std::ssize(tokens); position = lease.fed) {
    const int64_t rows = std::min(chunk, std::ssize(tokens) - position);
    const bool reserved = cache_.reserve(lease, position + rows, false);
    invariant(reserved, "one sequence alone always fits");
    Segment segment = segment_of(lease, tokens.subspan(position, rows));
    segment.logit_rows = rows;
    queue_transfers();
    executor_.compute_logits({&segment, 1}, logits);
    cache_.advance(lease, position + rows);
    sink(position, logits);
  }
  cache_.close(lease, Transcript({}, {}));
} catch (...) {
  cache_.clear();
  throw;
}

}  // namespace bitmill
