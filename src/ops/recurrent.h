// The ops that carry a state along each sequence.
#pragma once

#include <cstdint>

#include "bitmill/tensor.h"
#include "ops/batch.h"
#include "ops/rows.h"

namespace bitmill {

constexpr int64_t kMaxDeltaDim = 128;

struct DeltaShape {
  int64_t key_heads = 0;
  int64_t heads = 0;    // of values; a multiple of `key_heads`
  int64_t key_dim = 0;  // both a multiple of 16, at most `kMaxDeltaDim`
  int64_t value_dim = 0;
  int64_t taps = 0;  // of the convolution, 2 to 8

  /// Queries, keys and values, side by side in that order.
  [[nodiscard]] int64_t channels() const { return 2 * key_heads * key_dim + heads * value_dim; }
  /// Of one sequence: for each head a matrix, and its own copy of the last inputs of the convolution.
  [[nodiscard]] int64_t state_floats() const {
    return heads * (key_dim * value_dim + (taps - 1) * (2 * key_dim + value_dim));
  }
  bool operator==(const DeltaShape&) const = default;
};

/// Gated DeltaNet. Each channel of `qkv` goes through a causal convolution along its sequence, and SiLU. Each head of q
/// and k is divided by sqrt(sum of squares + 1e-6), and q also by sqrt(key_dim). Then for each head and token in turn:
///   S *= exp(decay_rate * softplus(decay + decay_bias));  S += k (sigmoid(strength) * (v - S^T k))^T;  o = S^T q
/// and y = norm(o) * gate_activation(gate).
///
/// Sequence s starts from row `state_slots[s][0]` of `states`, or from nothing at position 0, and leaves its state in
/// row `state_slots[s][1]`. Any further column 1 + j names the row for its state before its last j tokens, or is
/// negative; so a step may end in guesses, and the next go on from the last that was right. The rows that a sequence
/// writes differ. One may be the row that it reads, but no other sequence of the batch reads or writes any of them.
/// The order within a row is the back end's own. No other op of the same program touches `states`. A slot out of range
/// faults the device. `filter`, the norm's weight and each row of `states` start on 16 bytes, and `filter` has no gaps.
struct DeltaNet {
  Tensor qkv;       // f32 [M, shape.channels()]
  Tensor gate;      // f32 [M, heads * value_dim]
  Tensor strength;  // f32 [M, heads]
  Tensor decay;     // f32 [M, heads]
  Tensor y;         // f32 [M, heads * value_dim]
  DeltaShape shape;
  Tensor filter;            // f32 [channels, taps], the last tap for the token itself
  Tensor decay_rate;        // f32 [1, heads], not positive
  Tensor decay_bias;        // f32 [1, heads]
  RmsScale norm;            // of a head; required
  bool keys_tiled = false;  // head h uses key head h % key_heads, instead of h / (heads / key_heads)
  Tensor states;            // f32 [any, shape.state_floats()]
  Batch batch;              // its page table is not used
  bool batch_invariant = false;
  Activation gate_activation = Activation::silu;
};

}  // namespace bitmill
