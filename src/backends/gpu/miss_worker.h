// The host's side of a handoff: threads that watch the mailbox, and multiply the experts that the GPU posts there.
#pragma once

#include <atomic>
#include <optional>
#include <thread>
#include <vector>

#include "backends/gpu/host_tiles.h"
#include "backends/gpu/runtime.h"
#include "base/thread_pool.h"
#include "gpu/kernels/experts/handoff.h"

namespace bitmill::gpu {

/// What a post names. It must outlive the work that is queued.
struct HostStack {
  Segment segment;  // in the host's memory
  HostTiles tiles;
  float* share;       // see `Handoff`
  double link_speed;  // in bytes a second
  double cpu_speed;   // a running mean over whole posts
};

class MissWorker {
 public:
  /// Without a `fixed_share`, each stack's follows the two speeds.
  MissWorker(Runtime& runtime, int threads, std::optional<float> fixed_share);
  /// No work may still be queued.
  ~MissWorker();
  MissWorker(const MissWorker&) = delete;
  MissWorker& operator=(const MissWorker&) = delete;

  [[nodiscard]] Mailbox* mailbox() const { return reinterpret_cast<Mailbox*>(memory_.get()); }
  /// Sets the stack's share from its speeds.
  void balance(HostStack& stack) const;

 private:
  struct Scratch {
    std::vector<float> row;
    std::vector<HostTiles::Column> columns;
    int64_t job = -1;  // whose x these are, counting through all posts
  };

  void watch();
  void answer(HostStack& stack);
  void read_input(const HostStack& stack, int64_t job, Scratch& scratch) const;

  Buffer memory_;
  std::optional<float> fixed_share_;
  ThreadPool pool_;
  std::vector<Scratch> scratch_;  // for each thread
  int64_t jobs_before_ = 0;
  std::atomic<bool> stopped_ = false;
  std::thread watcher_;
};

}  // namespace bitmill::gpu
