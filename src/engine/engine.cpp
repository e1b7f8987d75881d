// The scheduler. On a device that works in the background it stays one step ahead of the tokens that it has seen, so
// the device never waits for the host. The price is one wasted row when a sequence draws an end token.
#include "engine/engine.h"

#include <utility>

#include "base/error.h"
#include "base/sizes.h"

namespace bitmill {
namespace {

constexpr auto kInvalid = ErrorKind::invalid_argument;
constexpr int64_t kMaxContext = int64_t{1} << 30;
constexpr int64_t kMaxSlots = 4096;
constexpr int64_t kScoreBytes = 256 << 20;  // of logits in one step of `score`

// With a CUDA context and the back end's own scratch, this keeps a dense model within 1 GiB beside weights and cache.
constexpr int64_t kActivationBytes = 192 << 20;
constexpr int64_t kFewestFastRows = 512;

StepLimits step_limits(const Device& device, const Network& network, int64_t context, int64_t slots) {
  const auto limits = [&](int64_t rows) {
    return StepLimits{std::max(std::min(rows, context * slots), slots), slots, ceil_div(context, kPageTokens)};
  };
  int64_t rows = device.preferred_step_rows();
  while (rows > kFewestFastRows && Executor::scratch_bytes(network, limits(rows)) > kActivationBytes) rows /= 2;
  StepLimits result = limits(rows);
  // A step stores all of its rows before any attends, so a ring holds them and the first one's window, in whole pages.
  const int64_t ring_pages = ceil_div(network.window() - 1 + result.rows, kPageTokens) + 1;
  if (network.window() > 0 && ring_pages < result.pages) result.ring_pages = ring_pages;
  return result;
}

/// What the caches take as a function of the pages of one sequence.
struct CacheCost {
  int64_t global_page = 0;
  int64_t window_page = 0;
  int64_t ring_pages = 0;

  [[nodiscard]] int64_t bytes(int64_t pages) const {
    return checked_mul(pages, global_page) + checked_mul(ring_pages > 0 ? ring_pages : pages, window_page);
  }
  [[nodiscard]] int64_t pages_within(int64_t budget) const {
    const int64_t pages = budget / (global_page + window_page);
    if (ring_pages == 0 || pages < ring_pages) return pages;
    return global_page > 0 ? (budget - ring_pages * window_page) / global_page : kMaxContext;
  }
};

int64_t choose_context(const Device& device, const Network& network, const EngineOptions& options) {
  if (network.pooling) fail(ErrorKind::unsupported, "the model is an encoder, which can only embed");
  network.check_context(options.context);
  if (options.context < 0 || options.context > kMaxContext || options.slots < 1 || options.slots > kMaxSlots) {
    fail(kInvalid, "cannot hold {} sequences of {} tokens; the limits are {} and {}", options.slots, options.context,
         kMaxSlots, kMaxContext);
  }
  const int64_t wanted = options.context > 0 ? options.context : network.context;
  const StepLimits limits = step_limits(device, network, wanted, options.slots);
  const CacheCost cost{KvPool::page_bytes(device, network, options.kv_type, false) * options.slots,
                       KvPool::page_bytes(device, network, options.kv_type, true) * options.slots, limits.ring_pages};
  const int64_t scratch = Executor::scratch_bytes(network, limits);
  const int64_t free = device.memory().free;
  // A GPU's own scratch is up to twice the activations. A context that nobody asked for also leaves room for others.
  const int64_t margin = options.context > 0 ? (device.is_asynchronous() ? 2 * scratch : 0)
                                             : std::max(free / 10, std::min<int64_t>(free / 2, 512 << 20));
  const int64_t fitting = cost.pages_within(std::max<int64_t>(free - scratch - margin, 0)) * kPageTokens;
  if (fitting >= wanted || (options.context == 0 && fitting > 0)) return std::min(wanted, fitting);
  fail(ErrorKind::out_of_memory,
       "a context of {} tokens{} needs {} of KV cache and {} of activations, but {} has {} free beside the weights; "
       "{} tokens would fit",
       wanted, options.slots > 1 ? fmt::format(" for {} sequences", options.slots) : "",
       memory_text(cost.bytes(limits.pages)), memory_text(scratch), device.name(), memory_text(free), fitting);
}

}  // namespace

Engine::Engine(Device& device, const Network& network, const EngineOptions& options)
    : device_(&device),
      vocab_(network.vocab),
      candidates_(network.vocab),
      window_(network.window()),
      context_(choose_context(device, network, options)),
      limits_(step_limits(device, network, context_, options.slots)),
      pool_(device, network, options.kv_type, limits_.pages * options.slots, limits_.ring_pages * options.slots),
      executor_(device, network, pool_.caches(), limits_),
      slots_(options.slots) {}

Engine::~Engine() {
  try {
    device_->synchronize({});  // a step that was queued ahead may still be using the memory
  } catch (const Error&) {     // NOLINT(bugprone-empty-catch): nobody is waiting for that step's result
  }
}

void Engine::limit_vocabulary(int64_t size) { candidates_ = std::clamp<int64_t>(size, 1, vocab_); }

void Engine::check_tokens(std::span<const int32_t> tokens, int64_t room) const {
  if (tokens.empty()) fail(kInvalid, "the prompt has no tokens");
  if (std::ssize(tokens) + room > context_) {
    fail(kInvalid, "the prompt has {} tokens, but the context holds {}{}; shorten it or ask for a longer context",
         tokens.size(), context_, room > 0 ? ", the answer included" : "");
  }
  for (const int32_t id : tokens) {
    if (id < 0 || id >= vocab_) fail(kInvalid, "the token id {} is out of range: the model has {} ids", id, vocab_);
  }
}

int64_t Engine::start(int64_t slot, Request request) {
  check_tokens(request.prompt, 1);
  request.sampling.check();
  if (request.max_tokens < 0) fail(kInvalid, "cannot generate {} tokens", request.max_tokens);
  Slot& s = slots_.at(slot);
  const int64_t length = std::ssize(request.prompt);
  // The last token is always fed again, for its logits.
  stop(slot, std::min<int64_t>(std::ranges::mismatch(s.tokens, request.prompt).in1 - s.tokens.begin(), length - 1));
  if (request.max_tokens == 0) return s.fed;
  s.tokens = std::exchange(request.prompt, {});
  s.end = length + std::min(request.max_tokens, context_ - length);
  s.at_end = s.end - length == request.max_tokens ? Finish::max_tokens : Finish::context_full;
  s.request = std::move(request);
  return s.fed;
}

void Engine::stop(int64_t slot, int64_t keep) {
  Slot& s = slots_.at(slot);
  ++s.requests;
  s.end = 0;
  s.fed = std::min<int64_t>({s.fed, std::ssize(s.tokens), keep});
  if (s.overwritten > std::max<int64_t>(s.fed - window_ + 1, 0)) s.fed = s.overwritten = 0;
  s.tokens.resize(s.fed);
  pool_.fit(s.pages, s.fed);  // a queued step may still write to these pages, but before any later step does
}

bool Engine::busy() const {
  return std::ranges::any_of(slots_, [](const Slot& slot) { return slot.end > 0; });
}

std::span<const Drawn> Engine::step() try {
  drawn_.clear();
  const size_t depth = device_->is_asynchronous() ? Executor::kMaxQueued : 1;
  while (queued_.size() < depth && queue_step()) {
  }
  if (!queued_.empty()) collect_step();
  return drawn_;
} catch (...) {
  executor_.abandon();
  queued_.clear();
  for (int64_t slot = 0; slot < std::ssize(slots_); ++slot) stop(slot, 0);
  throw;
}

bool Engine::queue_step() {
  segments_.clear();
  std::vector<PendingDraw> draws;
  int64_t rows = 0;
  // Single rows come first: they must not starve behind a prompt, and attention has a faster kernel for them.
  std::vector<int64_t> prompts;
  for (int64_t slot = 0; slot < std::ssize(slots_); ++slot) {
    if (!slots_[slot].wants_rows()) continue;
    if (slots_[slot].unfed() == 1) {
      rows += add_segment(slot, 1, draws);
    } else {
      prompts.push_back(slot);
    }
  }
  for (const int64_t slot : prompts) {
    if (rows < limits_.rows) rows += add_segment(slot, limits_.rows - rows, draws);
  }
  if (rows == 0) return false;
  executor_.queue(segments_, candidates_);
  // Only now, since the segments point at the old values.
  for (size_t i = 0; i < draws.size(); ++i) slots_[draws[i].slot].last_draw = -1 - static_cast<int32_t>(i);
  queued_.push_back(std::move(draws));
  return true;
}

int64_t Engine::add_segment(int64_t slot, int64_t max_rows, std::vector<PendingDraw>& draws) {
  Slot& s = slots_[slot];
  const int64_t rows = std::min(s.unfed(), max_rows);
  const int32_t* tokens = s.fed < std::ssize(s.tokens) ? &s.tokens[s.fed] : &s.last_draw;
  pool_.fit(s.pages, s.fed + rows);
  Segment segment{
      .tokens = {tokens, static_cast<size_t>(rows)}, .position = s.fed, .pages = s.pages, .ring = ring_of(slot)};
  s.fed += rows;
  if (limits_.ring_pages > 0) {
    s.overwritten = std::max(s.overwritten, (std::ssize(s.pages) - limits_.ring_pages) * kPageTokens);
  }
  if (s.fed >= std::ssize(s.tokens)) {
    segment.logit_rows = 1;
    segment.sampling = s.request.sampling.at(s.fed);
    draws.push_back({slot, s.requests});
  }
  segments_.push_back(segment);
  return rows;
}

void Engine::collect_step() {
  const std::span<const int32_t> tokens = executor_.collect();
  const std::vector<PendingDraw>& draws = queued_.front();
  for (size_t i = 0; i < draws.size(); ++i) {
    Slot& s = slots_[draws[i].slot];
    if (s.requests != draws[i].request) continue;
    s.tokens.push_back(tokens[i]);
    Finish finish = std::ssize(s.tokens) == s.end ? s.at_end : Finish::not_yet;
    if (std::ranges::count(s.request.end_tokens, tokens[i]) > 0) finish = Finish::end_token;
    drawn_.push_back({draws[i].slot, tokens[i], finish});
    if (finish != Finish::not_yet) stop(draws[i].slot);
  }
  queued_.pop_front();
}

void Engine::score(std::span<const int32_t> tokens, int64_t chunk, const LogitSink& sink) {
  invariant(!busy(), "scoring has the engine to itself");
  check_tokens(tokens, 0);
  if (chunk < 1) fail(kInvalid, "a step must feed at least one token, not {}", chunk);
  const int64_t max_logit_rows = std::max<int64_t>(kScoreBytes / (vocab_ * size_of(DType::f32)), 1);
  Slot& s = slots_[0];
  stop(0, 0);
  std::vector<float> logits;
  for (int64_t position = 0; position < std::ssize(tokens);) {
    const int64_t rows = std::min({chunk, limits_.rows, max_logit_rows, std::ssize(tokens) - position});
    pool_.fit(s.pages, position + rows);
    const Segment segment{tokens.subspan(position, rows), position, s.pages, rows, {}, ring_of(0)};
    executor_.compute_logits({&segment, 1}, logits);
    sink(position, logits);
    position += rows;
  }
}

}  // namespace bitmill
