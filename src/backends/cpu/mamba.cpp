// The short convolution and Mamba 2. A task is one sequence's share of a state: some channels, or a head.
#include <algorithm>

#include "backends/cpu/cpu_ops.h"

namespace bitmill::cpu {
namespace {

constexpr int64_t kTaskChannels = 512;

/// Calls `advance(first, end, state)` for the rows of sequence `s`, on the floats of its state that `shares` has. The
/// state moves from slot to slot, and in each runs up to the row after which that slot is to keep it.
template <class Advance>
void run_sequence(const Batch& batch, int64_t s, const Tensor& shares, Context& context, const Advance& advance) {
  const auto slot_in = [&](int64_t column) { return element<int32_t>(batch.state_slots, s, column); };
  int64_t row = element<int32_t>(batch.starts, 0, s);
  const int64_t end = element<int32_t>(batch.starts, 0, s + 1);
  if (!context.check(row, end) || !context.check(end - 1, batch.positions.cols) ||
      !context.check(slot_in(0), shares.rows) || !context.check(slot_in(1), shares.rows)) {
    return;
  }
  const float* earlier =
      element<int32_t>(batch.positions, 0, row) == 0 ? nullptr : &element<float>(shares, slot_in(0), 0);
  for (int64_t column = std::min(batch.state_slots.cols - 1, end - row); column > 0; --column) {
    if (slot_in(column) < 0 || !context.check(slot_in(column), shares.rows)) continue;
    float* state = &element<float>(shares, slot_in(column), 0);
    if (earlier == nullptr) {
      std::fill_n(state, shares.cols, 0.0F);
    } else if (earlier != state) {
      std::copy_n(earlier, shares.cols, state);
    }
    advance(row, end + 1 - column, state);
    row = end + 1 - column;
    earlier = state;
  }
}

}  // namespace

void execute(const ShortConv& op, Context& context) {
  const int64_t kept = op.filter.rows - 1;
  const int64_t shares = ceil_div(op.x.cols, kTaskChannels);
  context.pool.run(op.batch.state_slots.rows * shares, [&](int64_t task, int /*thread*/) {
    const int64_t channel = task % shares * kTaskChannels;
    const int64_t count = std::min(kTaskChannels, op.x.cols - channel);
    run_sequence(op.batch, task / shares, op.states.col_range(kept * channel, kept * count), context,
                 [&](int64_t first, int64_t end, float* window) {
                   context.kernels.short_conv(op, channel, count, first, end, window);
                 });
  });
}

void execute(const Mamba2& op, Context& context) {
  const MambaShape& s = op.shape;
  const Kernels& kernels = context.kernels;
  const int64_t floats = s.head_dim * s.state_dim;
  context.pool.run(op.batch.state_slots.rows * s.heads, [&](int64_t task, int /*thread*/) {
    const int64_t head = task % s.heads;
    run_sequence(op.batch, task / s.heads, op.states.col_range(head * floats, floats), context,
                 [&](int64_t first, int64_t end, float* state) { kernels.mamba_head(op, head, first, end, state); });
  });
  const Elementwise gating{.a = op.gate, .b = op.y, .y = op.y, .activation = Activation::silu};
  context.for_each_row(op.y.rows, op.y.cols, [&](int64_t row, int /*thread*/) {
    kernels.elementwise(gating, row, 0, op.y.cols);
    for (int64_t first = 0; first < op.y.cols; first += s.group_width()) {
      kernels.rms_scale({op.norm.weight.col_range(first, s.group_width()), op.norm.eps},
                        &element<float>(op.y, row, first), s.group_width());
    }
  });
}

}  // namespace bitmill::cpu
