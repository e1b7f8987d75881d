// One sequence of the whole context comes first. Then come window pages and states for more sequences, within half of
// the memory, and then more pages.
#include "engine/memory_plan.h"

#include <algorithm>

#include "base/error.h"
#include "base/sizes.h"
#include "engine/prefix_cache.h"

namespace bitmill {
namespace {

constexpr auto kInvalid = ErrorKind::invalid_argument;
constexpr int64_t kMaxContext = int64_t{1} << 30;
constexpr int64_t kMaxCacheTokens = int64_t{1} << 35;
constexpr int64_t kMaxSlots = 4096;

// With a CUDA context and the back end's own scratch, this keeps a dense model within 1 GiB beside weights and cache.
constexpr int64_t kActivationBytes = 192 << 20;
constexpr int64_t kFewestFastRows = 512;

void check(const Network& network, const EngineOptions& options) {
  network.require(Output::logits);
  if (options.draft != nullptr && options.draft->pooling) fail(kInvalid, "the draft model is an encoder");
  network.check_context(options.context);
  if (options.context < 0 || options.context > kMaxContext || options.slots < 1 || options.slots > kMaxSlots) {
    fail(kInvalid, "cannot hold {} sequences of {} tokens; the limits are {} and {}", options.slots, options.context,
         kMaxSlots, kMaxContext);
  }
  const int64_t least = std::max<int64_t>(options.context, 1);
  if (options.cache_tokens != 0 && (options.cache_tokens < least || options.cache_tokens > kMaxCacheTokens)) {
    fail(kInvalid, "a cache of {} tokens is not possible: it must hold one context ({}), and at most {}",
         options.cache_tokens, least, kMaxCacheTokens);
  }
  if (options.draft_tokens < 0 || options.draft_tokens > kMaxDraftTokens) {
    fail(kInvalid, "cannot guess {} tokens ahead; the limit is {}", options.draft_tokens, kMaxDraftTokens);
  }
}

/// The largest value in [least, most] that fits, or `least`.
template <class Fits>
int64_t largest(int64_t least, int64_t most, const Fits& fits) {
  while (least < most) {
    const int64_t middle = most - (most - least) / 2;
    if (fits(middle)) {
      least = middle;
    } else {
      most = middle - 1;
    }
  }
  return least;
}

/// The sizes for one network.
class Sizer {
 public:
  Sizer(const Device& device, const Network& network, const EngineOptions& options, int64_t context)
      : network_(&network), slots_(options.slots), guesses_(std::min(options.draft_tokens * slots_, kMaxDraftRows)) {
    for (rows_ = device.preferred_step_rows(); rows_ > kFewestFastRows; rows_ /= 2) {
      if (scratch(context) <= kActivationBytes) break;
    }
  }

  [[nodiscard]] const Network& network() const { return *network_; }
  [[nodiscard]] int64_t scratch(int64_t context) const { return Executor::scratch_bytes(*network_, limits(context)); }

  /// With window pages and states for `sequences`, and about as many again to be cached.
  [[nodiscard]] NetworkPlan plan(int64_t context, int64_t pages, int64_t sequences) const {
    NetworkPlan plan{context, limits(context), {pages, 0, network_->states.empty() ? 0 : 3 * sequences + 1}};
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
    return {std::max(std::min(rows_, context * slots_), draws), slots_, pages_for(context), draws};
  }

  const Network* network_;
  int64_t slots_;
  int64_t guesses_;
  int64_t rows_ = 0;
};

}  // namespace

MemoryPlan plan_memory(const Device& device, const Network& network, const EngineOptions& options) {
  check(network, options);
  const int64_t asked_pages = pages_for(options.cache_tokens);
  int64_t wanted = options.context > 0 ? options.context : network.context;
  if (asked_pages > 0) wanted = std::min(wanted, options.cache_tokens);
  std::vector<Sizer> sizers{{device, network, options, wanted}};
  if (options.draft != nullptr) {
    options.draft->check_context(wanted);
    sizers.emplace_back(device, *options.draft, EngineOptions{.slots = options.slots}, wanted);
  }
  int64_t scratch = 0;
  for (const Sizer& sizer : sizers) scratch += sizer.scratch(wanted);
  const auto bytes = [&](int64_t context, int64_t pages, int64_t sequences) {
    int64_t total = 0;
    for (const Sizer& sizer : sizers) {
      total += KvPool::bytes(device, sizer.network(), options.kv_type, sizer.plan(context, pages, sequences).pool);
    }
    return total;
  };

  // A GPU's own scratch is up to twice the activations. A size that nobody asked for also leaves room for others.
  const int64_t free = device.memory().free;
  const int64_t all = free - scratch * (device.is_asynchronous() ? 3 : 1);
  const int64_t polite = free - scratch - std::max(free / 10, std::min<int64_t>(free / 2, 512 << 20));
  const bool asked = options.context > 0 || asked_pages > 0;
  const int64_t budget = asked ? all : polite;
  const int64_t most_pages = std::max(asked_pages, pages_for(wanted));
  const int64_t least_pages = largest(
      0, most_pages, [&](int64_t pages) { return bytes(std::min(wanted, pages * kPageTokens), pages, 1) <= budget; });
  if (least_pages < (asked ? most_pages : 1)) {
    fail(ErrorKind::out_of_memory,
         "a {} of {} tokens needs {} of KV cache and {} of activations, but {} has {} free beside the weights; "
         "{} tokens would fit",
         options.cache_tokens > wanted ? "cache" : "context", std::max(wanted, options.cache_tokens),
         memory_text(bytes(wanted, most_pages, 1)), memory_text(scratch), device.name(), memory_text(free),
         least_pages * kPageTokens);
  }

  const int64_t context = std::min(wanted, least_pages * kPageTokens);
  // A host's cache fills up with old prefixes, and its memory has other uses.
  const int64_t room = asked_pages > 0 ? all : device.is_asynchronous() ? std::min(polite, all) : polite / 4;
  const int64_t full_pages = asked_pages > 0 ? asked_pages : least_pages * options.slots;
  const int64_t sequences = largest(1, options.slots, [&](int64_t count) {
    const int64_t extra = bytes(context, full_pages, count) - bytes(context, full_pages, 1);
    return extra <= std::max(room, polite) / 2 && bytes(context, least_pages, count) <= std::max(room, polite);
  });
  const int64_t pages = largest(least_pages, std::min(full_pages, pages_for(kMaxCacheTokens)), [&](int64_t count) {
    return bytes(context, count, 1) <= room && bytes(context, count, sequences) <= std::max(room, polite);
  });
  return {sizers.front().plan(context, pages, sequences), sizers.back().plan(context, pages, sequences)};
}

}  // namespace bitmill
