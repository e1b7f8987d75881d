// Runs steps on a device: one upload, one compiled program and one small copy back for each.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "engine/kv_pool.h"
#include "engine/request.h"
#include "engine/step_layout.h"

namespace bitmill {

/// The largest step.
struct StepLimits {
  int64_t rows = 0;
  int64_t sequences = 0;
  int64_t pages = 0;  // of one sequence
  int64_t draws = 0;
};

/// The host's copy of what a step drew: every row's token, and then for each row its logprobs and their ids.
class StepResult {
 public:
  static constexpr int64_t kLogprobWords = 1 + 2 * kMaxTopLogprobs;

  StepResult(std::span<const std::byte> bytes, int64_t rows, int64_t top) : bytes_(bytes), rows_(rows), top_(top) {}

  [[nodiscard]] int32_t token(int64_t row) const { return word<int32_t>(row); }
  void read_logprobs(int64_t row, int64_t top, Drawn& drawn) const;

 private:
  template <class T>
  [[nodiscard]] T word(int64_t index) const {
    T value;
    std::memcpy(&value, bytes_.data() + index * sizeof(T), sizeof(T));
    return value;
  }

  std::span<const std::byte> bytes_;
  int64_t rows_;
  int64_t top_;
};

class Executor {
 public:
  static constexpr size_t kMaxQueued = 2;

  /// The first three arguments must outlive it.
  Executor(Device& device, const Network& network, const KvPool& pool, const StepLimits& limits, bool batch_invariant);

  /// The activations of the largest step that draws tokens.
  static int64_t scratch_bytes(const Network& network, const StepLimits& limits);

  /// Compiles the kernels of every size of step, and keeps the programs of the steps that only decode.
  void warm_up(int64_t candidates, bool window_table);

  /// Queues a step, with a draw for each row of its logits. At most `kMaxQueued` may await `collect`.
  void queue(std::span<const Segment> segments, const Draws& draws);
  /// Waits for the oldest queued step. The result lasts until the next `queue`.
  StepResult collect();
  /// Forgets the queued steps, after an error.
  void abandon() { collected_ = queued_; }

  /// Runs a step with no draws, and returns what `Network::emit` gives: logits, or an encoder's rows.
  void compute_logits(std::span<const Segment> segments, std::vector<float>& logits);

 private:
  struct Compiled {
    std::unique_ptr<Program> program;  // null for a shape that has come only once
    Tensor logits;
    uint64_t last_use = 0;
  };
  /// Memory that all programs share. It doubles when a step needs more, so a run pays only for the steps that it takes.
  struct Arena {
    Buffer memory;
    int64_t bytes = 0;
    int64_t most = 0;  // that a step which draws can need; only `compute_logits` goes beyond
  };

  struct Emitted {
    std::vector<Op> ops;
    Tensor logits;
  };
  struct Queued {
    std::unique_ptr<Readback> readback;
    int64_t top_logprobs = 0;
  };

  Tensor launch(std::span<const Segment> segments, const Draws& draws, const StepShape& shape);
  Compiled& remember(const StepShape& shape);
  Emitted emit(const StepShape& shape);
  void emit_draws(Graph& graph, const StepShape& shape, const Tensor& logits) const;
  [[nodiscard]] StepShape shape_for(std::span<const Segment> segments, const Draws& draws) const;
  void reserve(Arena& arena, int64_t needed);

  Device* device_;
  const Network* network_;
  const KvPool* pool_;
  StepLimits limits_;
  bool batch_invariant_;

  Arena scratch_;
  Arena metadata_;
  Arena changes_;
  Buffer results_;  // as `StepResult` reads them
  std::map<StepShape, Compiled> programs_;
  uint64_t launches_ = 0;

  std::array<Queued, kMaxQueued> readbacks_;
  size_t queued_ = 0;
  size_t collected_ = 0;
  std::vector<int32_t> host_metadata_;
};

}  // namespace bitmill
