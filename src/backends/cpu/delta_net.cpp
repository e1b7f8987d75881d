// Gated DeltaNet, a head of a sequence to each task. A head's state is S, in the kernel's order, and then the last
// `taps - 1` rows of its own q, k and v before the convolution, oldest first.
#include <algorithm>
#include <array>
#include <cmath>

#include "backends/cpu/cpu_ops.h"
#include "backends/cpu/states.h"

namespace bitmill::cpu {
namespace {

constexpr int64_t kTileTokens = 32;

/// A head's q, k or v.
struct Columns {
  int64_t first;  // in `qkv`
  int64_t count;
};

float decay_of(const DeltaNet& op, int64_t row, int64_t head) {
  const float x = element<float>(op.decay, row, head) + element<float>(op.decay_bias, 0, head);
  const float power = element<float>(op.decay_rate, 0, head) * (std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))));
  return power < -40 ? 0 : std::exp(power);  // what would be left of S could be subnormal, and so slow
}

class HeadRun {
 public:
  HeadRun(Carver& carver, const DeltaNet& op) : head_{&op} {
    const int64_t channels = head_.channels();
    head_.filter = carver.take<float>(op.shape.taps * channels);
    head_.window = carver.take<float>((op.shape.taps - 1 + kTileTokens) * channels);
    head_.mixed = carver.take<float>(kTileTokens * channels);
    head_.decays = carver.take<float>(kTileTokens);
    head_.strengths = carver.take<float>(kTileTokens);
  }

  void run(const Kernels& kernels, int64_t head, int64_t first, int64_t end, float* state) {
    const DeltaNet& op = *head_.op;
    const DeltaShape& s = op.shape;
    const int64_t key_head = op.keys_tiled ? head % s.key_heads : head / (s.heads / s.key_heads);
    const std::array<Columns, 3> parts{{{key_head * s.key_dim, s.key_dim},
                                        {(s.key_heads + key_head) * s.key_dim, s.key_dim},
                                        {2 * s.key_heads * s.key_dim + head * s.value_dim, s.value_dim}}};
    head_.index = head;
    head_.matrix = state;
    float* filter = head_.filter;
    for (int64_t tap = 0; tap < s.taps; ++tap) {
      for (const Columns& part : parts) {
        for (int64_t i = 0; i < part.count; ++i) *filter++ = element<float>(op.filter, part.first + i, tap);
      }
    }
    float* history = state + s.key_dim * s.value_dim;
    const int64_t kept = (s.taps - 1) * head_.channels();
    for (int64_t row = first; row < end; row += kTileTokens) {
      const int64_t tokens = std::min(kTileTokens, end - row);
      float* next = std::copy_n(history, kept, head_.window);
      for (int64_t t = 0; t < tokens; ++t) {
        for (const Columns& part : parts)
          next = std::copy_n(&element<float>(op.qkv, row + t, part.first), part.count, next);
        head_.decays[t] = decay_of(op, row + t, head);
        head_.strengths[t] = 1 / (1 + std::exp(-element<float>(op.strength, row + t, head)));
      }
      std::copy_n(next - kept, kept, history);
      kernels.delta_tile(head_, row, tokens);
    }
  }

 private:
  DeltaHead head_;
};

}  // namespace

ScratchSize scratch_size(const DeltaNet& op) { return {.each_thread = measure<HeadRun>(op)}; }

void execute(const DeltaNet& op, Context& context) {
  const Batch& batch = op.batch;
  const int64_t floats = op.shape.state_floats() / op.shape.heads;
  context.pool.run(batch.state_slots.rows * op.shape.heads, [&](int64_t task, int thread) {
    const int64_t head = task % op.shape.heads;
    run_sequence(batch, task / op.shape.heads, op.states.col_range(head * floats, floats), context,
                 [&](int64_t first, int64_t end, float* state) {
                   context.carve_for_thread<HeadRun>(thread, op).run(context.kernels, head, first, end, state);
                 });
  });
}

}  // namespace bitmill::cpu
