// The device's one stream of work. A step's upload, program and readback go into one command buffer.
#pragma once

#include <deque>

#include "backends/metal/pipeline.h"

namespace bitmill::metal {

/// Safe to use from several threads.
class Queue {
 public:
  /// Stands for all the work up to some point.
  using Ticket = int64_t;

  explicit Queue(Id device);
  ~Queue();

  /// The chain waits for `submit` or the next chain, so that a copy can still join its command buffer.
  void run(std::shared_ptr<const Chain> chain);
  // Offsets and sizes are multiples of four.
  void copy(SharedRegion from, UInteger from_offset, SharedRegion to, UInteger to_offset, UInteger bytes);
  void fill_zero(SharedRegion to, UInteger offset, UInteger bytes);

  /// Sends all the work so far.
  Ticket submit();
  /// Throws, once, if the GPU has failed in any work so far.
  void wait(Ticket ticket);
  /// Waits for everything, and keeps a failure for the next `wait`.
  void drain();
  [[nodiscard]] bool is_idle();

 private:
  struct Batch {
    Owned commands;
    std::vector<std::shared_ptr<const void>> in_use;
    bool has_chain = false;
  };

  /// Gives `body` a new encoder of the open batch.
  void encode(const Method<Id()>& new_encoder, const std::function<void(Id)>& body);
  void commit();
  /// Drops the batches that have ended, waiting for those up to `ticket`.
  void retire(Ticket ticket);

  Owned queue_;
  std::mutex mutex_;
  Batch open_;
  std::deque<Batch> committed_;
  Ticket retired_ = 0;  // how many batches
  std::string failure_;
};

}  // namespace bitmill::metal
