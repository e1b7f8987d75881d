// Gated DeltaNet, a head of a sequence to each task. A head's state is S, [key_dim][value_dim], and then the last
// `taps - 1` rows of its own q, k and v before the convolution, oldest first.
#include <algorithm>
#include <array>
#include <cmath>

#include "backends/cpu/cpu_ops.h"

namespace bitmill::cpu {
namespace {

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

float inverse_length(const float* x, int64_t count, float eps) {
  for (int64_t i = 0; i < count; ++i) eps += x[i] * x[i];
  return 1 / std::sqrt(eps);
}

void advance(const DeltaNet& op, int64_t row, int64_t head, float* state) {
  const DeltaShape& s = op.shape;
  const int64_t key_head = op.keys_tiled ? head % s.key_heads : head / (s.heads / s.key_heads);
  const int64_t channels = 2 * s.key_dim + s.value_dim;
  float* history = state + s.key_dim * s.value_dim;
  std::array<float, 3 * kMaxDeltaDim> mixed{};
  for (int64_t c = 0; c < channels; ++c) {
    const int64_t column = c >= 2 * s.key_dim ? 2 * (s.key_heads - 1) * s.key_dim + head * s.value_dim + c
                                              : (c / s.key_dim * (s.key_heads - 1) + key_head) * s.key_dim + c;
    float total = 0;
    for (int64_t tap = 0; tap < s.taps; ++tap) {
      const float x = tap + 1 < s.taps ? history[tap * channels + c] : element<float>(op.qkv, row, column);
      total += x * element<float>(op.filter, column, tap);
      if (tap > 0) history[(tap - 1) * channels + c] = x;
    }
    mixed[c] = total * sigmoid(total);
  }
  const float* q = mixed.data();
  const float* k = q + s.key_dim;
  const float q_factor = inverse_length(q, s.key_dim, 1e-6F) / std::sqrt(static_cast<float>(s.key_dim));
  const float k_factor = inverse_length(k, s.key_dim, 1e-6F);
  const float x = element<float>(op.decay, row, head) + element<float>(op.decay_bias, 0, head);
  const float decay =
      std::exp(element<float>(op.decay_rate, 0, head) * (std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x)))));
  const float strength = sigmoid(element<float>(op.strength, row, head));

  std::array<float, kMaxDeltaDim> delta{};
  std::array<float, kMaxDeltaDim> output{};
  for (int64_t i = 0; i < s.key_dim; ++i) {
    for (int64_t j = 0; j < s.value_dim; ++j) delta[j] += (state[i * s.value_dim + j] *= decay) * k[i];
  }
  for (int64_t j = 0; j < s.value_dim; ++j) delta[j] = (k[s.key_dim + j] - delta[j] * k_factor) * strength * k_factor;
  for (int64_t i = 0; i < s.key_dim; ++i) {
    for (int64_t j = 0; j < s.value_dim; ++j) {
      output[j] += (state[i * s.value_dim + j] += k[i] * delta[j]) * (q[i] * q_factor);
    }
  }
  const auto width = static_cast<float>(s.value_dim);
  const float factor = inverse_length(output.data(), s.value_dim, op.norm.eps * width) * std::sqrt(width);
  for (int64_t j = 0; j < s.value_dim; ++j) {
    const float gate = element<float>(op.gate, row, head * s.value_dim + j);
    element<float>(op.y, row, head * s.value_dim + j) =
        output[j] * factor * element<float>(op.norm.weight, 0, j) * gate * sigmoid(gate);
  }
}

}  // namespace

void execute(const DeltaNet& op, Context& context) {
  const Batch& batch = op.batch;
  const int64_t floats = op.shape.state_floats() / op.shape.heads;
  context.pool.run(batch.state_slots.rows * op.shape.heads, [&](int64_t task, int /*thread*/) {
    const int64_t s = task / op.shape.heads;
    const int64_t head = task % op.shape.heads;
    const int64_t first = element<int32_t>(batch.starts, 0, s);
    const int64_t end = element<int32_t>(batch.starts, 0, s + 1);
    const int64_t from = element<int32_t>(batch.state_slots, s, 0);
    const int64_t to = element<int32_t>(batch.state_slots, s, 1);
    if (!context.check(first, end) || !context.check(end - 1, op.y.rows) || !context.check(from, op.states.rows) ||
        !context.check(to, op.states.rows)) {
      return;
    }
    float* state = &element<float>(op.states, to, head * floats);
    if (element<int32_t>(batch.positions, 0, first) == 0) {
      std::fill_n(state, floats, 0.0F);
    } else if (from != to) {
      std::copy_n(&element<float>(op.states, from, head * floats), floats, state);
    }
    for (int64_t row = first; row < end; ++row) advance(op, row, head, state);
  });
}

}  // namespace bitmill::cpu
