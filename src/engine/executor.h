// Runs steps on a device: one upload, one compiled program and one small copy back for each.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "engine/draws.h"
#include "engine/head_step.h"
#include "engine/host_rows.h"
#include "engine/kv_pool.h"
#include "engine/step_costs.h"
#include "engine/step_layout.h"

namespace bitmill {

/// The largest step.
struct StepLimits {
  int64_t rows = 0;
  int64_t sequences = 0;
  int64_t pages = 0;  // of one sequence
  int64_t draws = 0;
  bool drafts = false;  // the network's draft head takes part
};

class Executor {
 public:
  static constexpr size_t kMaxQueued = 2;

  /// The first three arguments must outlive it.
  Executor(Device& device, const Network& network, const KvPool& pool, const StepLimits& limits, bool batch_invariant);

  /// The activations of the largest step that draws tokens.
  static int64_t scratch_bytes(const Network& network, const StepLimits& limits);

  [[nodiscard]] StepCosts costs() const;
  [[nodiscard]] const ResultLayout& results() const { return result_layout_; }

  /// Compiles the kernels of every size of step, and keeps the programs of the steps that only decode.
  void warm_up(int64_t candidates, bool window_table);

  /// Queues a step, with a draw for each row of its logits, by its settings alone. At most `kMaxQueued` steps may await
  /// `collect`.
  void queue(std::span<const Segment> segments, const Draws& draws, const Drafts& drafts);
  /// The same in two halves, for draws of any kind. In between, while the device computes the logits, the host can
  /// collect the step before and make this one's penalties and masks from its tokens.
  void queue_logits(std::span<const Segment> segments, int64_t candidates, const Drafts& drafts);
  /// Waits for that step's drafts alone.
  StepResult collect_guesses();
  void queue_draws(const Draws& draws);
  /// Waits for the oldest queued step. The result lasts until more draws are queued.
  StepResult collect();
  /// Forgets the queued steps, after an error.
  void abandon() { collected_ = queued_; }

  /// Runs a step with no draws, and returns what `Network::emit` gives: logits, or an encoder's rows. Throws `bad_file`
  /// unless they are all finite.
  void compute_logits(std::span<const Segment> segments, std::vector<float>& logits, bool of_head = false);

 private:
  struct Outputs {
    Tensor logits;
    Tensor spare;                                        // as large, for draws that come later
    std::shared_ptr<const std::vector<Op>> after_draws;  // the head's, if those come later
  };
  struct Compiled {
    std::unique_ptr<Program> program;  // null for a shape that has come only once
    std::unique_ptr<Program> guesses;  // the head's, if the draws come later
    Outputs outputs;
    uint64_t last_use = 0;
  };
  /// Memory that all programs share. It doubles when a step needs more, so a run pays only for the steps that it takes.
  struct Arena {
    Buffer memory;
    int64_t bytes = 0;
    int64_t most = 0;  // that a step which draws can need; `compute_logits` and embeddings go beyond
  };

  struct Emitted;
  struct Queued {
    std::unique_ptr<Readback> readback;
    int64_t top_logprobs = 0;
  };

  /// `step` views the metadata. `memory` is the head's too, if the shape uses it.
  static Emitted emit_ops(const Network& network, const StepShape& shape, const Step& step, const Tensor& settings,
                          const HeadMemory& memory, std::byte* scratch);
  /// The ops never run, so any address will do.
  static Emitted trace(const Network& network, const StepShape& shape);

  [[nodiscard]] HeadMemory head_memory() const;
  [[nodiscard]] StepShape shape_for(std::span<const Segment> segments, Drawing drawing, int64_t candidates,
                                    const Drafts& drafts) const;
  const Outputs& launch(const StepShape& shape, std::span<const Segment> segments,
                        std::span<const SampleSettings> settings, const Drafts& drafts);
  void upload_head_words(const StepShape& shape, std::span<const Segment> segments, const Drafts& drafts);
  void compile(Emitted emitted, Compiled& compiled);
  void warm_up_guesses(const StepShape& one_row);
  Compiled& remember(const StepShape& shape);
  Emitted emit(const StepShape& shape);
  void warm_up_draws(StepShape one_row, int64_t candidates);
  void upload_words(Arena& arena);
  void read_back(int64_t logprob_rows, int64_t top_logprobs);
  void reserve(Arena& arena, int64_t needed);

  Device* device_;
  const Network* network_;
  const KvPool* pool_;
  StepLimits limits_;
  bool batch_invariant_;

  Arena scratch_;
  Arena metadata_;
  Arena head_words_;
  Arena operands_;  // of `queue_draws`; no program reads it
  ResultLayout result_layout_;
  Buffer results_;
  Buffer features_;  // see `HeadMemory`
  Buffer zeros_;
  HostRows host_rows_;
  Outputs undrawn_;  // of the last `queue_logits`
  std::map<StepShape, Compiled> programs_;
  uint64_t launches_ = 0;

  std::array<Queued, kMaxQueued> readbacks_;
  std::unique_ptr<Readback> guesses_;
  size_t queued_ = 0;
  size_t collected_ = 0;
  std::vector<int32_t> host_words_;
};

/// For a model whose outputs are NaN or infinite.
[[noreturn]] void fail_not_finite();

}  // namespace bitmill
