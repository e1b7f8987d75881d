// The rules of the ops that carry a state along each sequence.
#include "ops/checks/checks.h"

namespace bitmill::checks {
namespace {

constexpr int64_t kMaxDeltaHeads = 4096;

void check_states(Operands& in, const Tensor& states, int64_t floats, const Batch& batch, int64_t rows) {
  in.input("state_slots", batch.state_slots, {i32});
  in.require(batch.state_slots.cols >= 2, "state_slots has one column, and must have at least two");
  check_batch(in, batch, rows, batch.state_slots.rows);
  in.output("states", states, {f32, kAny, floats});
  in.memory("states", states.data, 16);
  in.require(states.stride % 4 == 0, "the rows of states do not start on 16 bytes");
}

}  // namespace

void check(const DeltaNet& op, Operands& in) {
  const DeltaShape& s = op.shape;
  validate(s);
  in.input("qkv", op.qkv, {f32, kAny, s.channels()});
  const int64_t rows = op.qkv.rows;
  in.input("gate", op.gate, {f32, rows, s.heads * s.value_dim});
  in.input("strength", op.strength, {f32, rows, s.heads});
  in.input("decay", op.decay, {f32, rows, s.heads});
  in.input("filter", op.filter, {f32, s.channels(), s.taps});
  in.input("decay_rate", op.decay_rate, {f32, 1, s.heads});
  in.input("decay_bias", op.decay_bias, {f32, 1, s.heads});
  in.require(static_cast<bool>(op.norm), "norm is missing");
  check_rms(in, "norm", op.norm, s.value_dim);
  check_activation(in, op.gate_activation);
  check_states(in, op.states, s.state_floats(), op.batch, rows);
  in.output("y", op.y, {f32, rows, op.gate.cols});
  in.memory("filter", op.filter.data, 16);
  in.memory("norm", op.norm.weight.data, 16);
  in.require(op.filter.stride == s.taps, "filter has gaps");
}

void check(const ShortConv& op, Operands& in) {
  in.input("x", op.x, {f32});
  in.require(op.x.cols % 4 == 0, "x has {} columns, and must have a multiple of 4", op.x.cols);
  const Operands::Spec like_x{f32, op.x.rows, op.x.cols};
  in.optional_input("input_gate", op.input_gate, like_x);
  in.optional_input("output_gate", op.output_gate, like_x);
  in.input("filter", op.filter, {f32, kAny, op.x.cols});
  in.require(op.filter.rows >= 2 && op.filter.rows <= kMaxConvTaps, "filter has {} taps, and must have 2 to {}",
             op.filter.rows, kMaxConvTaps);
  in.memory("filter", op.filter.data, 16);
  in.require(op.filter.stride == op.filter.cols, "filter has gaps");
  in.optional_input("bias", op.bias, {f32, 1, op.x.cols});
  if (op.bias) in.memory("bias", op.bias.data, 16);
  check_activation(in, op.activation);
  check_states(in, op.states, (op.filter.rows - 1) * op.x.cols, op.batch, op.x.rows);
  in.output("y", op.y, like_x);
}

void check(const Mamba2& op, Operands& in) {
  const MambaShape& s = op.shape;
  in.require(s.groups > 0 && s.heads > 0 && s.heads <= kMaxDeltaHeads && s.heads % s.groups == 0,
             "there are {} heads, and must be a multiple of the {} groups up to {}", s.heads, s.groups, kMaxDeltaHeads);
  in.require(s.head_dim > 0 && s.head_dim % 16 == 0 && s.head_dim <= kMaxMambaGroupWidth / (s.heads / s.groups),
             "head_dim is {}, and must be a multiple of 16 that makes a group at most {} wide", s.head_dim,
             kMaxMambaGroupWidth);
  in.require(s.state_dim > 0 && s.state_dim % 16 == 0 && s.state_dim <= kMaxMambaStateDim,
             "state_dim is {}, and must be a multiple of 16 up to {}", s.state_dim, kMaxMambaStateDim);
  in.input("xbc", op.xbc, {f32, kAny, s.channels()});
  const int64_t rows = op.xbc.rows;
  in.input("gate", op.gate, {f32, rows, s.width()});
  in.input("step", op.step, {f32, rows, s.heads});
  in.input("decay_rate", op.decay_rate, {f32, 1, s.heads});
  in.input("step_bias", op.step_bias, {f32, 1, s.heads});
  in.input("skip", op.skip, {f32, 1, s.heads});
  in.require(static_cast<bool>(op.norm), "norm is missing");
  check_rms(in, "norm", op.norm, s.width());
  in.memory("norm", op.norm.weight.data, 16);
  check_states(in, op.states, s.state_floats(), op.batch, rows);
  in.output("y", op.y, {f32, rows, s.width()});
}

}  // namespace bitmill::checks

namespace bitmill {

void validate(const DeltaShape& s) {
  constexpr auto kInvalid = ErrorKind::invalid_argument;
  if (s.key_heads < 1 || s.heads < 1 || s.heads > checks::kMaxDeltaHeads || s.heads % s.key_heads != 0) {
    fail(kInvalid, "delta_net: there are {} value heads, and must be a multiple of the {} key heads up to {}", s.heads,
         s.key_heads, checks::kMaxDeltaHeads);
  }
  for (const int64_t dim : {s.key_dim, s.value_dim}) {
    if (dim < 1 || dim % 16 != 0 || dim > kMaxDeltaDim) {
      fail(kInvalid, "delta_net: a head has {} elements, and must have a multiple of 16 up to {}", dim, kMaxDeltaDim);
    }
  }
  if (s.taps < 2 || s.taps > 8) fail(kInvalid, "delta_net: the convolution has {} taps, and must have 2 to 8", s.taps);
}

}  // namespace bitmill
