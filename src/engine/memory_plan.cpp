// A recurrent network's states for guesses and cached states come first, within an eighth and a quarter of the memory,
// and then one sequence of the whole context. Then come window pages and states for more sequences, within half of the
// memory, and then more pages.
#include "engine/memory_plan.h"

#include <algorithm>
#include <iterator>
#include <numeric>

#include "base/bisect.h"
#include "base/error.h"
#include "base/resources.h"
#include "base/sizes.h"
#include "engine/draft_policy.h"
#include "engine/prefix_cache.h"

namespace bitmill {
namespace {

constexpr auto kInvalid = ErrorKind::invalid_argument;
constexpr int64_t kMaxContext = int64_t{1} << 30;
constexpr int64_t kMaxCacheTokens = int64_t{1} << 35;
constexpr int64_t kMaxSlots = 4096;

// With a CUDA context and the back end's own scratch, this keeps a dense model within 1 GiB beside weights and cache.
constexpr int64_t kActivationBytes = 192 << 20;
constexpr int64_t kUsualRows = 2048;  // a device that asks for longer steps, to stream experts, gets twice as much
constexpr int64_t kFewestFastRows = 512;
constexpr int64_t kScoredRows = 64;  // of prompts in one step, for their logprobs

// When the slots are not given. On a CPU or an integrated GPU, a step gains little beyond a few dozen rows.
constexpr int64_t kFewestSlots = 4;
constexpr int64_t kHostSlots = 32;
constexpr int64_t kGpuSlots = 256;
constexpr int64_t kUsualSequence = 1024;  // tokens that the cache must have for each

// A turn of a conversation leaves two states and uses a third. Memory allowing, there are this many, or more if the
// cache has the pages for more turns. The host's memory makes up for a device that has fewer.
constexpr int64_t kWantedStates = 256;
constexpr int64_t kPagesPerState = 8;

void check(const Network& network, const EngineOptions& options) {
  network.require(Output::logits);
  if (options.draft != nullptr && options.draft->output != Output::logits)
    fail(kInvalid, "the draft model is an encoder");
  network.check_context(options.context);
  if (options.context < 0 || options.context > kMaxContext || options.slots < 0 || options.slots > kMaxSlots) {
    fail(kInvalid, "cannot hold {} sequences of {} tokens; the limits are {} and {}", options.slots, options.context,
         kMaxSlots, kMaxContext);
  }
  const int64_t least = std::max<int64_t>(options.context, 1);
  if (options.cache_tokens != 0 && (options.cache_tokens < least || options.cache_tokens > kMaxCacheTokens)) {
    fail(kInvalid, "a cache of {} tokens is not possible: it must hold one context ({}), and at most {}",
         options.cache_tokens, least, kMaxCacheTokens);
  }
  if (options.draft_tokens < kAutoDraftTokens || options.draft_tokens > kMaxDraftTokens) {
    fail(kInvalid, "cannot guess {} tokens ahead; the limit is {}", options.draft_tokens, kMaxDraftTokens);
  }
}

/// The sizes for one network.
class Sizer {
 public:
  Sizer(const Device& device, const Network& network, const EngineOptions& options, int64_t context)
      : network_(&network),
        slots_(options.slots),
        guesses_(most_guesses(network, options)),
        drafts_(uses_draft_head(network, options)),
        joint_rows_(network.joint_spans ? options.longest_span : 0) {
    // The logits of many slots must not shorten the steps of one prompt.
    const int64_t most_bytes = kActivationBytes * (device.preferred_step_rows() > kUsualRows ? 2 : 1);
    for (rows_ = device.preferred_step_rows(); rows_ > kFewestFastRows; rows_ /= 2) {
      const StepLimits one_prompt{std::min(rows_, context * slots_), 1, pages_for(context), 1, drafts_};
      if (Executor::scratch_bytes(network, one_prompt) <= most_bytes) break;
    }
  }

  void allow_guess_states(int64_t most) { guess_states_ = std::clamp<int64_t>(most, 0, guesses_); }

  [[nodiscard]] const Network& network() const { return *network_; }
  [[nodiscard]] int64_t scratch(int64_t context) const { return Executor::scratch_bytes(*network_, limits(context)); }

  /// With window pages and states for `sequences`, about as many again to be cached, and at least `states`.
  [[nodiscard]] NetworkPlan plan(int64_t context, int64_t pages, int64_t sequences, int64_t states) const {
    NetworkPlan plan{context, limits(context), {pages}};
    if (!network_->states.empty()) {
      plan.pool.states = std::max(3 * sequences + 1, states) + guess_states_;
      plan.pool.guess_states = guess_states_;
    }
    // A step stores all of its rows before any attends, so it needs them and the first one's window, in whole pages.
    const int64_t one_step = pages_for(network_->window() - 1 + plan.limits.rows) + 1;
    if (network_->window() == 0 || one_step >= pages_for(context)) return plan;
    const int64_t many = 2 * (sequences * (pages_for(network_->window()) + 3) + pages_for(plan.limits.rows));
    plan.pool.window_pages = sequences == 1 ? one_step : std::min(pages, many);
    return plan;
  }

 private:
  [[nodiscard]] StepLimits limits(int64_t context) const {
    const int64_t draws = slots_ + guesses_;
    const int64_t rows = std::max(std::min(rows_, context * slots_), draws + std::min(joint_rows_, context));
    return {rows, slots_, pages_for(context), std::min(std::max(draws, kScoredRows), rows), drafts_};
  }

  const Network* network_;
  int64_t slots_;
  int64_t guesses_;
  bool drafts_;
  int64_t guess_states_ = 0;
  int64_t joint_rows_;
  int64_t rows_ = 0;
};

/// The sizes for the model and its draft together, with a given number of slots.
class Planner {
 public:
  Planner(const Device& device, const Network& network, const EngineOptions& options)
      : device_(&device),
        options_(options),
        memory_(device.memory()),
        asked_pages_(pages_for(options.cache_tokens)),
        wanted_(std::min(options.context > 0 ? options.context : network.context,
                         asked_pages_ > 0 ? options.cache_tokens : kMaxContext)) {
    sizers_.emplace_back(device, network, options, wanted_);
    if (options.draft != nullptr) {
      options.draft->check_context(wanted_);
      sizers_.emplace_back(device, *options.draft, EngineOptions{.slots = options.slots}, wanted_);
    }
    for (const Sizer& sizer : sizers_) {
      const std::vector<int64_t>& floats = sizer.network().states;
      scratch_ += sizer.scratch(wanted_);
      state_bytes_ += std::reduce(floats.begin(), floats.end()) * size_of(DType::f32);
    }
    // A GPU's own scratch is up to twice the activations. A size that nobody asked for also leaves room for others:
    // much room, where a GPU commits the very memory that the system runs in.
    const int64_t free = memory_.free;
    all_ = free - scratch_ * (device.is_asynchronous() ? 3 : 1);
    const bool is_integrated = memory_.is_hosts && device.is_asynchronous();
    polite_ = free - scratch_ - std::max(free / (is_integrated ? 2 : 10), std::min<int64_t>(free / 2, 512 << 20));
    // A host's cache fills up with old prefixes, and its memory has other uses.
    room_ = asked_pages_ > 0 ? all_ : memory_.is_hosts ? polite_ / (is_integrated ? 2 : 4) : std::min(polite_, all_);
    if (state_bytes_ > 0) sizers_.front().allow_guess_states(room_for_states(8) / state_bytes_);
    states_ = cached_states();
  }

  /// Whether the context that was asked for fits, or else any.
  [[nodiscard]] bool is_possible() const { return least_pages() >= (is_asked() ? most_pages() : 1); }

  [[nodiscard]] int64_t least_memory() const { return memory_.free - all_ + bytes(wanted_, most_pages(), 1); }

  [[nodiscard]] MemoryPlan plan() const {
    const int64_t least = least_pages();
    if (!is_possible()) {
      fail(ErrorKind::out_of_memory,
           "a {} of {} tokens needs {} of KV cache and {} of activations, but {} has {} free beside the weights; "
           "{} tokens would fit",
           options_.cache_tokens > wanted_ ? "cache" : "context", std::max(wanted_, options_.cache_tokens),
           memory_text(bytes(wanted_, most_pages(), 1)), memory_text(scratch_), device_->name(),
           memory_text(memory_.free), least * kPageTokens);
    }
    const int64_t context = std::min(wanted_, least * kPageTokens);
    const int64_t budget = std::max(room_, polite_);
    const int64_t full = std::min(asked_pages_ > 0 ? asked_pages_ : least * options_.slots, pages_for(kMaxCacheTokens));
    const int64_t sequences = largest(1, options_.slots, [&](int64_t count) {
      const int64_t extra = bytes(context, full, count) - bytes(context, full, 1) + states_ * state_bytes_;
      return extra <= budget / 2 && fits(context, least, count, budget);
    });
    const int64_t pages = largest(least, full, [&](int64_t count) {
      return fits(context, count, 1, room_ + states_ * state_bytes_) && fits(context, count, sequences, budget);
    });
    MemoryPlan plan{sizers_.front().plan(context, pages, sequences, states_),
                    sizers_.back().plan(context, pages, sequences, states_)};
    if (plan.model.pool.states > 0 && keeps_many() && !memory_.is_hosts) {
      const int64_t missing = std::max<int64_t>(kWantedStates - plan.model.pool.states, 0);
      plan.model.pool.host_states = std::min(missing, host_memory().available / 4 / state_bytes_);
    }
    return plan;
  }

 private:
  [[nodiscard]] bool is_asked() const { return options_.context > 0 || asked_pages_ > 0; }
  [[nodiscard]] bool keeps_many() const { return options_.slots > 1 || asked_pages_ > pages_for(wanted_); }
  [[nodiscard]] int64_t most_pages() const { return std::max(asked_pages_, pages_for(wanted_)); }
  [[nodiscard]] int64_t least_pages() const {
    return largest(0, most_pages(), [&](int64_t pages) {
      return fits(std::min(wanted_, pages * kPageTokens), pages, 1, is_asked() ? all_ : polite_);
    });
  }

  /// For those that can be done without: one part in `parts` of the memory, if the sizes that were asked for leave
  /// that.
  [[nodiscard]] int64_t room_for_states(int64_t parts) const {
    const int64_t left = is_asked() ? std::min(polite_, all_) - bytes(wanted_, most_pages(), 1) : polite_;
    return std::min({polite_ / parts, left, memory_.largest_buffer});
  }

  [[nodiscard]] int64_t cached_states() const {
    if (state_bytes_ == 0 || !keeps_many()) return 0;
    const int64_t pages = asked_pages_ > 0 ? asked_pages_ : most_pages() * options_.slots;
    return std::clamp<int64_t>(room_for_states(4) / state_bytes_, 0, std::max(kWantedStates, pages / kPagesPerState));
  }

  [[nodiscard]] std::vector<int64_t> buffers(int64_t context, int64_t pages, int64_t sequences) const {
    std::vector<int64_t> all;
    for (const Sizer& sizer : sizers_) {
      const PoolSize size = sizer.plan(context, pages, sequences, states_).pool;
      std::ranges::copy(KvPool::bytes(*device_, sizer.network(), options_.kv_type, size), std::back_inserter(all));
    }
    return all;
  }

  [[nodiscard]] int64_t bytes(int64_t context, int64_t pages, int64_t sequences) const {
    const std::vector<int64_t> all = buffers(context, pages, sequences);
    return std::reduce(all.begin(), all.end());
  }

  [[nodiscard]] bool fits(int64_t context, int64_t pages, int64_t sequences, int64_t budget) const {
    const std::vector<int64_t> all = buffers(context, pages, sequences);
    return std::reduce(all.begin(), all.end()) <= budget &&
           std::ranges::all_of(all, [&](int64_t each) { return each <= memory_.largest_buffer; });
  }

  const Device* device_;
  EngineOptions options_;
  MemoryInfo memory_;
  int64_t asked_pages_;
  int64_t wanted_;  // context
  std::vector<Sizer> sizers_;
  int64_t scratch_ = 0;
  int64_t state_bytes_ = 0;  // of one sequence
  int64_t all_ = 0;          // the bytes for sizes that were asked for
  int64_t polite_ = 0;       // for those that were not
  int64_t room_ = 0;         // for pages beyond one context
  int64_t states_ = 0;
};

/// Whether every slot can hold a usual sequence, with a state to spare.
bool can_fill_slots(const NetworkPlan& plan) {
  const int64_t slots = plan.limits.sequences;
  return plan.pool.pages >= slots * pages_for(std::min(plan.context, kUsualSequence)) &&
         (plan.pool.states == 0 || plan.pool.states >= 2 * slots);
}

}  // namespace

int64_t least_memory(const Device& device, const Network& network, EngineOptions options) {
  check(network, options);
  if (options.slots == 0) options.slots = kFewestSlots;
  return Planner(device, network, options).least_memory();
}

MemoryPlan plan_memory(const Device& device, const Network& network, const EngineOptions& options) {
  check(network, options);
  if (options.slots > 0) return Planner(device, network, options).plan();
  EngineOptions trial = options;
  trial.slots = kFewestSlots;
  MemoryPlan best = Planner(device, network, trial).plan();
  const int64_t least_context = best.model.context - best.model.context / 16;  // more slots need room for more logits
  const int64_t most = !device.is_asynchronous() || device.memory().is_hosts ? kHostSlots : kGpuSlots;
  for (trial.slots *= 2; trial.slots <= most; trial.slots *= 2) {
    const Planner planner(device, network, trial);
    if (!planner.is_possible()) break;
    const MemoryPlan plan = planner.plan();
    if (plan.model.context < least_context || !can_fill_slots(plan.model)) break;
    best = plan;
  }
  return best;
}

}  // namespace bitmill
