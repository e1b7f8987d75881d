// The two recurrent ops of Mamba 2. LFM2 has the first alone.
//
// Both keep their states as `DeltaNet` does: in the rows of `states` that `batch.state_slots` names, in an order that
// is the back end's own. No other op of the same program touches `states`, and a slot out of range faults the device.
// Their vectors, `filter` and each row of `states` start on 16 bytes.
#pragma once

#include <cstdint>

#include "bitmill/activation.h"
#include "bitmill/tensor.h"
#include "ops/batch.h"
#include "ops/rows.h"

namespace bitmill {

constexpr int64_t kMaxConvTaps = 16;
constexpr int64_t kMaxMambaStateDim = 256;
constexpr int64_t kMaxMambaGroupWidth = 8192;

/// y = activation(convolution(x * input_gate) + bias) * output_gate, where the convolution is causal, runs along each
/// sequence, and treats each channel alone.
struct ShortConv {
  Tensor x;            // f32 [M, C], with C a multiple of 4
  Tensor input_gate;   // f32 [M, C]; optional
  Tensor output_gate;  // f32 [M, C]; optional
  Tensor y;            // f32 [M, C]
  Tensor filter;       // f32 [taps, C], with 2 to `kMaxConvTaps` taps, the last for the token itself
  Tensor bias;         // f32 [1, C]; optional
  Activation activation = Activation::none;
  Tensor states;  // f32 [any, (taps - 1) * C]
  Batch batch;    // its page table is not used
};

struct MambaShape {
  int64_t heads = 0;
  int64_t head_dim = 0;   // a multiple of 16
  int64_t groups = 0;     // of adjacent heads, which share B and C; each at most `kMaxMambaGroupWidth` wide
  int64_t state_dim = 0;  // a multiple of 16, at most `kMaxMambaStateDim`

  [[nodiscard]] int64_t width() const { return heads * head_dim; }
  [[nodiscard]] int64_t group_width() const { return width() / groups; }
  /// x, B and C, side by side in that order.
  [[nodiscard]] int64_t channels() const { return width() + 2 * groups * state_dim; }
  [[nodiscard]] int64_t state_floats() const { return width() * state_dim; }
};

/// The selective scan. For each head and token in turn, with d = softplus(step + step_bias):
///   S = exp(decay_rate * d) S + d x B^T;  o = S C + skip * x
/// and y = norm(o * silu(gate)), where the norm takes each group alone.
struct Mamba2 {
  Tensor xbc;   // f32 [M, shape.channels()]
  Tensor gate;  // f32 [M, shape.width()]
  Tensor step;  // f32 [M, heads]
  Tensor y;     // f32 [M, shape.width()]
  MambaShape shape;
  Tensor decay_rate;  // f32 [1, heads], not positive
  Tensor step_bias;   // f32 [1, heads]
  Tensor skip;        // f32 [1, heads]
  RmsScale norm;      // with a weight for each of shape.width(); required
  Tensor states;      // f32 [any, shape.state_floats()]
  Batch batch;        // its page table is not used
};

}  // namespace bitmill
