// On a device that works in the background the scheduler stays one step ahead of the tokens that it has seen, so the
// device never waits for the host. The price is one wasted row when a sequence draws an end token. Draws
// that depend on the last token, through a penalty or a mask, are queued apart, once it is known: the device is then
// still busy with their logits.
#include "engine/scheduler.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "models/draft_head.h"

namespace bitmill {
namespace {

constexpr int64_t kScoreBytes = 256 << 20;  // of logits in one step of `score`
constexpr float kCertain = 1e30F;           // a bias that no other logit can beat

Segment segment_of(const Lease& lease, std::span<const int32_t> tokens) {
  const int64_t pages = pages_for(lease.fed + lease.unsure + std::ssize(tokens));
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
      policy_(network, executor_.costs(), options) {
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

Transcript Scheduler::take_text(Request& request) const {
  Transcript text(std::exchange(request.prompt, {}), request.cache_scope, std::exchange(request.embeddings, {}),
                  network_->input_width());
  if (network_->adapters > 0) text.use_adapter(request.adapter);
  return text;
}

RequestId Scheduler::submit(Request request) {
  Sequence s{.id = ++last_id_, .rules = LogitRules(request), .text = take_text(request)};
  s.record = policy_.first_record();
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
int64_t Scheduler::cached_tokens(Request request) const {
  const Transcript text = take_text(request);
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
  drafts_.segments.clear();
  QueuedStep step{.drafts = drafts_.count};
  for (const bool single : {true, false}) {  // attention has a faster kernel for the leading single rows
    for (const Share& share : shares_) {
      if ((share.rows + share.guesses == 1) == single) add_segment(share, step);
    }
  }
  queue_transfers();
  if (step.draws_later) {
    executor_.queue_logits(segments_, draws_.candidates, drafts_);
  } else {
    describe_draws(step);
    executor_.queue(segments_, draws_, drafts_);
  }
  // Only now, since the segments point into the leases, and nothing that this step reads may be reused within it.
  for (const auto& [s, rows, guesses] : shares_) {
    cache_.advance(s->lease, s->lease.fed + rows, guesses);
    cache_.publish(s->lease, s->text);
  }
  queued_.push_back(std::move(step));
  ++counts_.steps;
  return true;
}

void Scheduler::queue_transfers() {
  for (const Transfer& transfer : cache_.take_transfers()) pool_.transfer(transfer);
}

// What the host lacks, the step reads from the results on the device.
std::span<const int32_t> Scheduler::ids_of(const Share& share) const {
  Sequence& s = *share.sequence;
  const int64_t fed = s.lease.fed;
  if (fed + share.rows + share.guesses <= s.size()) return s.text.tokens().subspan(fed, share.rows);
  s.ids.assign(1, fed < s.size() ? s.text.tokens()[fed] : ResultLayout::id_of_draw(s.last_draw));
  for (int64_t j = 0; j < share.guesses; ++j) {
    const int64_t guess = j * std::ssize(shares_) + std::ssize(segments_);
    s.ids.push_back(drafts_.checked ? executor_.results().id_of_guess(guess) : s.guesses[j]);
  }
  return s.ids;
}

void Scheduler::add_segment(const Share& share, QueuedStep& step) {
  Sequence& s = *share.sequence;
  const auto index = static_cast<int32_t>(segments_.size());
  Segment& segment = segments_.emplace_back(segment_of(s.lease, ids_of(share)));
  segment.text = &s.text;
  if (!network_->states.empty()) segment.guess_states = std::span(s.lease.guess_states).first(share.guesses);
  const auto assumed = static_cast<int32_t>(policy_.assume(std::max(share.guesses, drafts_.count)));
  if (plan_.limits.drafts) {
    drafts_.segments.push_back({s.request.sampling, s.request.end_tokens, s.last_draw, assumed,
                                static_cast<int32_t>(s.lease.unsure), s.last_index, s.lease.guess_states});
  }

  // A row's logits draw the token after it.
  const int64_t end = s.lease.fed + std::ssize(segment.tokens);
  const int64_t place = s.scored < s.prompt_size ? s.scored : std::max(s.size(), s.lease.fed + 1);
  if (place > end) return;
  segment.logit_rows = end + 1 - place;
  s.scored = std::min(end + 1, s.prompt_size);
  step.awaited.push_back({s.id, place, segment.logit_rows, share.guesses, assumed});
  step.rows += segment.logit_rows;
  step.draws_later |= s.rules.any() || s.request.logprobs.has_value();
  s.last_step = drafts_.rests ? -1 : counts_.steps + 1;
  s.last_index = index;
  s.last_draw = static_cast<int32_t>(step.rows - 1 - share.guesses);
  ++s.unseen;
}

void Scheduler::queue_late_draws() {
  if (queued_.empty() || !std::exchange(queued_.front().draws_later, false)) return;
  const QueuedStep& step = queued_.front();
  if (step.drafts > 0) {  // they come long before the logits
    const StepResult result = executor_.collect_guesses();
    for (const Awaited& awaited : step.awaited) {
      const auto found = sequences_.find(awaited.request);
      if (found != sequences_.end()) read_guesses(found->second, step, awaited, result);
    }
  }
  describe_draws(step);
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
    if (!s.rules.any()) continue;
    const std::span<const uint32_t> mask = s.rules.apply(draws_);
    if (!allows_any(mask)) s.dead_end = place;
    if (place + 1 == end) break;
    const int32_t guess = s.guesses[pushed];
    if (!allows(mask, guess) || std::ranges::count(s.request.end_tokens, guess) > 0) break;
    s.rules.push(guess);
  }
  if (s.rules.any()) s.rules.pop(pushed);
}

void Scheduler::score(std::span<const int32_t> tokens, int64_t chunk, const Engine::LogitSink& sink, bool of_head) try {
  const Transcript text({tokens.begin(), tokens.end()}, {});
  if (of_head) tokens = tokens.first(tokens.size() - 1);
  if (of_head && network_->draft_head->block > 0) chunk = std::min(chunk, network_->draft_head->block);
  chunk =
      std::min({chunk, plan_.limits.rows, std::max<int64_t>(kScoreBytes / (network_->vocab * size_of(DType::f32)), 1)});
  Lease lease = cache_.open({}, std::ssize(tokens), 0);
  std::vector<float> logits;
  for (int64_t position = 0; position < std::ssize(tokens); position = lease.fed) {
    const int64_t rows = std::min(chunk, std::ssize(tokens) - position);
    const bool reserved = cache_.reserve(lease, position + rows);
    invariant(reserved, "one sequence alone always fits");
    Segment segment = segment_of(lease, tokens.subspan(position, rows));
    segment.logit_rows = rows;
    segment.text = &text;
    queue_transfers();
    executor_.compute_logits({&segment, 1}, logits, of_head);
    cache_.advance(lease, position + rows);
    sink(position, logits);
  }
  cache_.close(lease, Transcript({}, {}));
} catch (...) {
  cache_.clear();
  throw;
}

}  // namespace bitmill
