// A rank's place in the group of cards, with a thread that watches its card.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "ops/card.h"
#include "ops/marker.h"
#include "shards/health.h"

namespace bitmill::shards {

/// It tells `health` how far the card has come, and aborts the sums once `health` has a failure. Each card has its own
/// thread, since any call may block for ever on one that hangs.
class CardWatch {
 public:
  /// The device and `health` must outlive it.
  CardWatch(Device& device, int rank, std::unique_ptr<Communicator> communicator, Health& health,
            const Patience& patience);
  ~CardWatch();
  CardWatch(const CardWatch&) = delete;
  CardWatch& operator=(const CardWatch&) = delete;

  /// Queues a marker, and then the sum over the ranks, if it has any values. For one thread at a time.
  void end_stage(float* values, int64_t count);

 private:
  struct Awaited {
    std::unique_ptr<Marker> marker;  // null where work is done as soon as it is queued
    uint64_t sums = 0;               // that the card has come to when it reaches the marker
  };

  [[nodiscard]] std::unique_ptr<Marker> set_marker();
  void watch(std::chrono::milliseconds between_probes);
  void collect_markers();

  HasMarkers* markers_;
  int rank_;
  std::unique_ptr<Communicator> communicator_;
  Health& health_;
  uint64_t sums_queued_ = 0;
  std::mutex mutex_;  // for the next two; never held during a call to the device
  std::deque<Awaited> queued_;
  std::vector<std::unique_ptr<Marker>> spare_;
  std::deque<Awaited> awaited_;  // this and `progress_` are the thread's
  Progress progress_;
  std::atomic<bool> is_in_nccl_ = false;
  std::atomic<bool> stopped_ = false;
  std::thread thread_;
};

}  // namespace bitmill::shards
