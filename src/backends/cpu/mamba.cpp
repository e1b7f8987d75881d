// The short convolution and Mamba 2. A task is one sequence's share of a state: some channels, or a head.
#include <algorithm>

#include "backends/cpu/cpu_ops.h"
#include "backends/cpu/states.h"

namespace bitmill::cpu {
namespace {

constexpr int64_t kTaskChannels = 512;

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
