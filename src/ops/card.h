// What a device with memory of its own offers beside `Device`, so that a model may be larger than that memory:
// a cache of experts, and sums with other cards.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "ops/device.h"

namespace bitmill {

/// Uses of cached experts so far. The numbers wrap.
struct ExpertCounts {
  uint32_t hits = 0;
  uint32_t misses = 0;
  uint32_t on_cpu = 0;  // of the misses
};

/// One card's membership of a group.
class Communicator {
 public:
  virtual ~Communicator() = default;
  /// Queued. Every rank makes the same call, and all get the same sums in place.
  virtual void all_reduce(float* values, int64_t count) = 0;
  // These two are for any thread.
  /// Throws if the group has broken.
  virtual void check() = 0;
  /// Ends the sums that wait, with wrong results.
  virtual void abort() = 0;
};

struct GroupPlace {
  std::string group;  // from `Card::new_group` on rank 0
  int rank = 0;
  int ranks = 0;
  std::function<void()> check_others;  // called while the others are awaited; it throws to give up
};

class Card {
 public:
  virtual ~Card() = default;

  /// From now on the process takes at most this much of the card, the driver's share included.
  virtual void limit_memory(int64_t bytes) = 0;
  /// What an allocation of this size takes.
  [[nodiscard]] virtual int64_t allocation_bytes(int64_t bytes) const = 0;
  /// What weights take with `slots` of their experts on the card. Only the shapes, formats and scales are read.
  [[nodiscard]] virtual int64_t weight_bytes(const WeightSource& source, int64_t slots) const = 0;

  [[nodiscard]] virtual bool can_cache_experts() const = 0;
  /// For the weights that are cached from now on: in a step of few rows, this many threads multiply some of the missing
  /// experts while the others are copied. Their `share` of the misses follows the measured speeds, unless it is given.
  virtual void share_misses(int threads, std::optional<float> share) = 0;
  /// Keeps the experts in pinned host memory, and the `slots` last used on the card too. Only a matmul with expert ids
  /// may use the result. All such weights share room for two whole stacks, which large steps go through.
  /// Throws `out_of_memory`, and leaves the source readable, if the host's memory cannot be pinned.
  virtual std::unique_ptr<Weights> prepare_cached(const WeightSource& source, int64_t slots) = 0;
  /// Waits for the queued work.
  virtual ExpertCounts expert_counts() = 0;

  // These two throw `unsupported` but on an NVIDIA GPU, where they need NCCL.
  virtual std::string new_group() = 0;
  /// Waits for all ranks. The result must not outlive the device.
  virtual std::unique_ptr<Communicator> join_group(const GroupPlace& place) = 0;
};

/// Null for a device that computes on the host.
inline Card* card_of(Device& device) { return dynamic_cast<Card*>(&device); }

}  // namespace bitmill
