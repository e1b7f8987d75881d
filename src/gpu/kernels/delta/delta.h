// What the Gated DeltaNet kernels share: the op's operands as one head of one sequence sees them.
//
// A head's state is S transposed, [value_dim][key_dim], and then the last `taps - 1` rows of its own q, k and v before
// the convolution, oldest first. Heads that share keys each keep a copy of those, so that no block waits for another.
#pragma once

#include <array>

#include "gpu/kernels/common/math.h"
#include "gpu/kernels/common/tensor_ref.h"
#include "gpu/kernels/matmul/packed.h"
#include "gpu/kernels/plan.h"
#include "ops/recurrent.h"

namespace bitmill::gpu {

struct DeltaProblem {
  int key_heads = 0;
  int heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  int taps = 0;
  bool keys_tiled = false;
  Activation gate_activation = Activation::silu;
  TensorKind qkv, gate, y;
  bool keeps_earlier = false;  // states, of rows before a sequence's last
  PackFormat next;             // fragments of y, from the recurrent kernel

  auto operator<=>(const DeltaProblem&) const = default;
  /// A head's q, k and v, side by side.
  [[nodiscard]] int channels() const { return 2 * key_dim + value_dim; }
  [[nodiscard]] int state_floats() const { return key_dim * value_dim + (taps - 1) * channels(); }
};

constexpr float kDeltaNormEps = 1e-6F;

class DeltaHead {
 public:
  /// Reads only what may be read before the wait on the previous kernel.
  DeltaHead(KernelBuilder& k, const DeltaProblem& problem, U32 sequence, U32 head);

  /// Runs `body` if the sequence's rows and slots are in range. Either way, it has then waited.
  void if_valid(const KernelBuilder::Body& body) const;

  [[nodiscard]] U32 index() const { return head_; }
  [[nodiscard]] U32 first_row() const { return first_row_; }
  [[nodiscard]] U32 end_row() const { return end_row_; }

  /// The column of `qkv` that holds one of the head's channels.
  [[nodiscard]] U32 column(U32 channel) const;
  [[nodiscard]] Vals<float> filter(U32 channel) const;
  [[nodiscard]] Vals<float> input(U32 row, U32 channel, int count) const;
  /// The same for row `first_row() + index - (taps - 1)`, which the state may hold.
  [[nodiscard]] Vals<float> input_or_history(U32 index, U32 channel, int count) const;

  /// Of the state that the sequence starts from: runs of `count` floats, at each of `offsets` from `base`.
  [[nodiscard]] Vals<float> old_state(U32 base, const std::vector<int>& offsets, int count) const;
  [[nodiscard]] Ptr<float> new_state() const { return new_state_; }
  /// With `keeps_earlier`: the slot for the state after a row, and `body` with the head's place there, if it has one.
  [[nodiscard]] U32 slot_after(U32 row) const;
  void in_slot(U32 slot, const std::function<void(Ptr<float>)>& body) const;
  [[nodiscard]] U32 history_offset(U32 row, U32 channel) const;

  /// `strength` and `decay` as they are in memory.
  [[nodiscard]] std::array<F32, 2> load_gates(U32 row) const;
  /// The base-2 logarithm of what the state is multiplied by.
  [[nodiscard]] F32 log_decay(F32 raw) const;

  [[nodiscard]] TensorRef gate(U32 row) const;
  [[nodiscard]] TensorRef y(U32 row) const;
  /// What normalises S^T q, for a q of length 1, from the sum of its squares.
  [[nodiscard]] F32 output_factor(F32 squares) const;

 private:
  [[nodiscard]] Ptr<float> state(U32 slot) const;

  KernelBuilder& k_;
  const DeltaProblem& p_;
  U32 head_;
  U32 first_slot_;  // the sequence's first entry of `state_slots`
  U32 first_row_;
  U32 end_row_;
  Bool valid_;
  Bool continues_;
  Ptr<float> old_state_;
  Ptr<float> new_state_;
  F32 decay_rate_;
  F32 decay_bias_;
};

/// SiLU of the filter times the last `filter.size()` inputs.
F32 convolve(const Vals<float>& filter, const Vals<float>& inputs);

/// For the first `sequences` sequences, a token at a time.
void launch_recurrent_delta(const DeltaProblem& problem, int64_t sequences, Args args, Plan& plan);

bool has_chunked_delta(const DeltaProblem& problem, const Target& target);
/// For the sequences from `single_rows` on, which number `sequences` and have `rows` rows.
void launch_chunked_delta(const DeltaProblem& problem, int64_t rows, int64_t sequences, Args args, Plan& plan);

}  // namespace bitmill::gpu
