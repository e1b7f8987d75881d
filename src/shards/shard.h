// One rank: a device with its parts of the weights, which does what rank 0's messages say.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "shards/card_watch.h"
#include "shards/link.h"
#include "shards/rewrite.h"

namespace bitmill::shards {

/// Adds the steps to a message of the topic `compile` or `run`.
void put_steps(Message& message, RankSteps steps, const Device& device);

class Shard {
 public:
  /// The device must outlive it.
  Shard(Device& device, int rank) : device_(device), rank_(rank) {}

  [[nodiscard]] Device& device() const { return device_; }
  [[nodiscard]] int rank() const { return rank_; }
  /// Before any op runs. `health` must outlive it.
  void join(std::unique_ptr<Communicator> communicator, Health& health, const Patience& patience) {
    card_.emplace(device_, rank_, std::move(communicator), health, patience);
  }

  // For any thread.
  void add_weights(uint64_t id, std::unique_ptr<Weights> weights);
  void drop_weights(uint64_t id);

  /// For the topics about programs and ops.
  void apply(Message message);
  /// Of any rank but 0: obeys until rank 0 says goodbye.
  void serve(Link& link);

 private:
  struct Mirror {
    Buffer memory;
    int64_t bytes = 0;
  };
  /// Ops, and the sum that follows them.
  struct Stage {
    std::vector<Op> ops;
    std::unique_ptr<Program> program;
    AllReduce sum;
  };

  [[nodiscard]] std::byte* own_address(const void* address, int64_t bytes = 0) const;
  Op take_op(Message& message) const;
  std::vector<Stage> take_stages(Message& message) const;
  void run(const std::vector<Stage>& stages);

  Device& device_;
  int rank_;
  std::optional<CardWatch> card_;  // before all memory, since freeing that waits for sums which it may have to abort
  mutable std::mutex mutex_;       // for the weights
  std::map<uint64_t, std::unique_ptr<Weights>> weights_;
  std::map<uintptr_t, Mirror> mirrors_;  // by rank 0's address
  std::map<uint64_t, std::vector<Stage>> programs_;
};

}  // namespace bitmill::shards
