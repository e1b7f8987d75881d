// Runs steps on a device: one upload, one compiled program and one small copy back for each.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "engine/step_layout.h"
#include "models/network.h"

namespace bitmill {

/// The largest step.
struct StepLimits {
  int64_t rows = 0;
  int64_t sequences = 0;   // and so draws
  int64_t pages = 0;       // of one sequence
  int64_t ring_pages = 0;  // of one sequence; see `Ring`
};

class Executor {
 public:
  static constexpr size_t kMaxQueued = 2;

  /// All three arguments must outlive it.
  Executor(Device& device, const Network& network, std::span<const KvCache> caches, const StepLimits& limits);

  /// The activations of the largest step that draws tokens.
  static int64_t scratch_bytes(const Network& network, const StepLimits& limits);

  /// Queues a step that draws among the ids below `candidates`. At most `kMaxQueued` may await `collect`.
  void queue(std::span<const Segment> segments, int64_t candidates);
  /// Waits for the oldest queued step, and returns its draws. They last until the next call.
  std::span<const int32_t> collect();
  /// Forgets the queued steps, after an error.
  void abandon() { collected_ = queued_; }

  /// Runs a step with no draws, and returns what `Network::emit` gives: logits, or an encoder's rows.
  void compute_logits(std::span<const Segment> segments, std::vector<float>& logits);

 private:
  struct Compiled {
    std::unique_ptr<Program> program;
    Tensor logits;
    uint64_t last_use = 0;
  };
  /// Memory that all programs share. It doubles when a step needs more, so a run pays only for the steps that it takes.
  struct Arena {
    Buffer memory;
    int64_t bytes = 0;
    int64_t most = 0;  // that a step which draws can need; only `compute_logits` goes beyond
  };

  const Compiled& launch(std::span<const Segment> segments, const StepShape& shape);
  Compiled compile(const StepShape& shape);
  void reserve(Arena& arena, int64_t needed);

  Device* device_;
  const Network* network_;
  std::span<const KvCache> caches_;
  StepLimits limits_;

  Arena scratch_;
  Arena metadata_;
  Buffer draws_;
  std::map<StepShape, Compiled> programs_;
  uint64_t launches_ = 0;

  std::array<std::unique_ptr<Readback>, kMaxQueued> readbacks_;
  size_t queued_ = 0;
  size_t collected_ = 0;
  std::vector<int32_t> host_metadata_;
  std::vector<int32_t> host_draws_;
};

}  // namespace bitmill
