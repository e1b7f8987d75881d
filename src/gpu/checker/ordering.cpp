#include "gpu/checker/ordering.h"

#include <algorithm>

#include "base/sizes.h"

namespace bitmill::gpu::checker {
namespace {

// Clocks grow in whole chunks, which the compiler turns into vector code.
constexpr size_t kChunk = 32;

void raise_chunks(int32_t* __restrict clock, const int32_t* other, size_t size) {
  for (size_t at = 0; at < size; at += kChunk) {
    for (size_t i = 0; i < kChunk; ++i) clock[at + i] = clock[at + i] < other[at + i] ? other[at + i] : clock[at + i];
  }
}

}  // namespace

void advance(Clock& clock, int agent, int32_t time) {
  if (agent >= std::ssize(clock)) clock.resize(round_up<size_t>(agent + 1, kChunk));
  clock[agent] = std::max(clock[agent], time);
}

void join(Clock& clock, const Clock& other) {
  static const auto kRaise = Vectorised<&raise_chunks>::best();
  if (clock.size() < other.size()) clock.resize(other.size());
  kRaise(clock.data(), other.data(), other.size());
}

void Ordering::reset(int threads, bool has_async_copies) {
  threads_ = threads;
  first_copy_agent_ = threads + threads / kWarpSize;
  agents_ = first_bulk_agent_ = first_copy_agent_ + (has_async_copies ? threads : 0);
  now_ = 1;
  warps_.assign(threads / kWarpSize, {});
  landed_.assign(threads, 0);
}

bool Ordering::lane_knows(int agent, int32_t time, int thread) const {
  if (agent == copy_agent(thread) && landed_[thread] >= time) return true;
  return std::ranges::any_of(warps_[thread / kWarpSize].by_some, [&](const Learned& learned) {
    return (learned.lanes >> thread % kWarpSize & 1) != 0 && covers(learned.clock, agent, time);
  });
}

void Ordering::release_own(int warp, Mask lanes, Clock& clock) {
  for (const Learned& learned : warps_[warp].by_some) {
    if ((learned.lanes & lanes) != 0) join(clock, learned.clock);
  }
  const int32_t time = tick();
  for_each_lane(lanes, [&](int lane) {
    const int thread = warp * kWarpSize + lane;
    advance(clock, thread, time);
    if (landed_[thread] != 0) advance(clock, copy_agent(thread), landed_[thread]);
  });
}

void Ordering::release(int warp, Mask lanes, Clock& clock) {
  join(clock, warps_[warp].common);
  release_own(warp, lanes, clock);
}

void Ordering::acquire(int warp, Mask lanes, const Clock& clock) {
  if (lanes == kAllLanes) return join(warps_[warp].common, clock);
  std::vector<Learned>& by_some = warps_[warp].by_some;
  const auto same = std::ranges::find(by_some, lanes, &Learned::lanes);
  if (same == by_some.end()) return by_some.push_back({lanes, clock});
  join(same->clock, clock);
}

void Ordering::sync_warp(int warp) {
  warps_[warp].met_at = now_;
  release_own(warp, kAllLanes, warps_[warp].common);
  warps_[warp].by_some.clear();
}

}  // namespace bitmill::gpu::checker
