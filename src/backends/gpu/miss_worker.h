// The host's side of a handoff: threads that watch the mailbox, and multiply the experts that the GPU posts there.
#pragma once

#include <atomic>
#include <list>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "backends/gpu/host_tiles.h"
#include "backends/gpu/miss_split.h"
#include "backends/gpu/runtime.h"
#include "base/thread_pool.h"
#include "gpu/kernels/experts/handoff.h"

namespace bitmill::gpu {

/// What stacks of one shape and format have in common, so that all learn from the posts of each.
struct ExpertKind {
  TileLayout layout;
  int64_t rows;
  int64_t cols;
  HostTiles tiles;
  Buffer memory;  // of the share
  MissSplit split;
  bool has_posted = false;  // lately

  /// See `Handoff`.
  [[nodiscard]] float* share() const { return reinterpret_cast<float*>(memory.get()); }
};

/// What a post names. It must outlive the work that is queued.
struct HostStack {
  Segment segment;  // in the host's memory
  ExpertKind* kind;
};

class MissWorker {
 public:
  /// Without a `fixed_share`, the shares follow the speeds of the CPU and the link.
  MissWorker(Runtime& runtime, int threads, std::optional<float> fixed_share);
  /// No work may still be queued.
  ~MissWorker();
  MissWorker(const MissWorker&) = delete;
  MissWorker& operator=(const MissWorker&) = delete;

  [[nodiscard]] Mailbox* mailbox() const { return reinterpret_cast<Mailbox*>(memory_.get()); }
  /// `HostTiles` must support its tiles. For one thread at a time, like the next.
  HostStack adopt(const Segment& segment);
  /// In bytes a second. The highest counts, since the others were held up.
  void note_link_speed(double speed) { link_speed_ = std::max(link_speed_.load(), speed); }

 private:
  struct Scratch {
    std::vector<float> row;
    std::vector<HostTiles::Line> spread;
    int64_t job = -1;  // whose x these are, counting through all posts
  };

  void watch();
  void try_idle_kinds_again();
  void answer(const HostStack& stack);
  void read_input(const HostStack& stack, int64_t job, Scratch& scratch) const;

  Runtime& runtime_;
  Buffer memory_;
  std::optional<float> fixed_share_;
  std::atomic<double> link_speed_ = 0;
  std::mutex mutex_;  // for the list itself
  std::list<ExpertKind> kinds_;
  ThreadPool pool_;
  std::vector<Scratch> scratch_;  // for each thread
  int64_t jobs_before_ = 0;
  std::atomic<bool> stopped_ = false;
  std::thread watcher_;
};

}  // namespace bitmill::gpu
