// Happens-before within a block, by vector clocks.
//
// An agent is whatever touches shared memory on a timeline of its own: a thread, a thread's cp.async, a warp's wgmma,
// or the bulk copies of one mbarrier. A clock says, for each agent, up to what time its accesses are known to be over.
// The lanes of a warp share one clock, and keep apart only what some of them have learned since they last met.
#pragma once

#include <string>
#include <vector>

#include "gpu/checker/lanes.h"

namespace bitmill::gpu::checker {

/// Agents past the end are at time 0.
using Clock = std::vector<int32_t>;

void advance(Clock& clock, int agent, int32_t time);
void join(Clock& clock, const Clock& other);

class Ordering {
 public:
  void reset(int threads, bool has_async_copies);

  // A thread's agent is its index.
  [[nodiscard]] int wgmma_agent(int warp) const { return threads_ + warp; }
  [[nodiscard]] int copy_agent(int thread) const { return first_copy_agent_ + thread; }
  int new_bulk_agent() { return agents_++; }
  /// The thread that made or asked for an agent's writes; -1 for bulk copies.
  [[nodiscard]] int writing_thread(int agent) const {
    return agent < threads_ ? agent : agent < first_bulk_agent_ ? agent - first_copy_agent_ : -1;
  }

  /// The time of threads and their copies. Wgmma count in groups, and bulk copies in phases.
  [[nodiscard]] int32_t now() const { return now_; }
  int32_t tick() { return now_++; }
  /// When the lanes of a warp last met.
  [[nodiscard]] int32_t met_at(int warp) const { return warps_[warp].met_at; }

  /// Whether what `agent` did at `time` happens before what `thread` does now.
  [[nodiscard]] bool precedes(int agent, int32_t time, int thread) const {
    return agent == thread || covers(warps_[thread / kWarpSize].common, agent, time) || lane_knows(agent, time, thread);
  }

  /// Adds to `clock` all that these lanes have done and know of.
  void release(int warp, Mask lanes, Clock& clock);
  void acquire(int warp, Mask lanes, const Clock& clock);
  void sync_warp(int warp);
  void copies_landed(int thread, int32_t time) { landed_[thread] = time; }
  void wgmma_finished(int warp, int32_t group) { advance(warps_[warp].common, wgmma_agent(warp), group); }

 private:
  struct Learned {
    Mask lanes;
    Clock clock;
  };
  struct WarpClocks {
    Clock common;
    std::vector<Learned> by_some;
    int32_t met_at = 0;
  };

  static bool covers(const Clock& clock, int agent, int32_t time) {
    return agent < std::ssize(clock) && clock[agent] >= time;
  }
  [[nodiscard]] bool lane_knows(int agent, int32_t time, int thread) const;
  void release_own(int warp, Mask lanes, Clock& clock);

  int threads_ = 0;
  int first_copy_agent_ = 0;
  int first_bulk_agent_ = 0;
  int agents_ = 0;
  int32_t now_ = 1;
  std::vector<WarpClocks> warps_;
  std::vector<int32_t> landed_;  // for each thread, up to when it has awaited its own copies
};

}  // namespace bitmill::gpu::checker
