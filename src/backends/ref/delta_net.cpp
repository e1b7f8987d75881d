// Gated DeltaNet. A state holds each head's S, [key_dim][value_dim], and then the last rows of qkv, oldest first.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/ref/ref_ops.h"
#include "backends/ref/rows.h"

namespace bitmill::ref {
namespace {

Row unit_vector(std::span<const double> x) {
  const double length = std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 1e-6));
  Row unit(x.begin(), x.end());
  for (double& v : unit) v /= length;
  return unit;
}

/// Also moves `history` on by a row.
Row convolve(const DeltaNet& op, int64_t row, std::span<double> history) {
  const int64_t channels = op.shape.channels();
  Row window(history.begin(), history.end());
  for (const double v : load_row(op.qkv, row)) window.push_back(v);
  std::copy(window.begin() + channels, window.end(), history.begin());
  Row mixed(channels);
  for (int64_t c = 0; c < channels; ++c) {
    const Row filter = load_row(op.filter, c);
    for (int64_t tap = 0; tap < op.shape.taps; ++tap) mixed[c] += filter[tap] * window[tap * channels + c];
    mixed[c] = activate(Activation::silu, mixed[c]);
  }
  return mixed;
}

void advance(const DeltaNet& op, int64_t row, std::span<double> state) {
  const DeltaShape& s = op.shape;
  const int64_t matrix = s.key_dim * s.value_dim;
  const Row mixed = convolve(op, row, state.subspan(s.heads * matrix, (s.taps - 1) * s.channels()));
  const Row strengths = load_row(op.strength, row);
  const Row decays = load_row(op.decay, row);
  const Row rates = load_row(op.decay_rate, 0);
  const Row biases = load_row(op.decay_bias, 0);
  Row y(s.heads * s.value_dim);
  for (int64_t head = 0; head < s.heads; ++head) {
    const int64_t key_head = op.keys_tiled ? head % s.key_heads : head / (s.heads / s.key_heads);
    const Row q = unit_vector(std::span(mixed).subspan(key_head * s.key_dim, s.key_dim));
    const Row k = unit_vector(std::span(mixed).subspan((s.key_heads + key_head) * s.key_dim, s.key_dim));
    const double* v = &mixed[2 * s.key_heads * s.key_dim + head * s.value_dim];
    const double x = decays[head] + biases[head];
    const double decay = std::exp(rates[head] * (std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x)))));
    const std::span<double> output = std::span(y).subspan(head * s.value_dim, s.value_dim);
    for (int64_t j = 0; j < s.value_dim; ++j) {
      const auto at = [&](int64_t i) -> double& { return state[head * matrix + i * s.value_dim + j]; };
      double recalled = 0;
      for (int64_t i = 0; i < s.key_dim; ++i) recalled += (at(i) *= decay) * k[i];
      const double delta = activate(Activation::sigmoid, strengths[head]) * (v[j] - recalled);
      for (int64_t i = 0; i < s.key_dim; ++i) output[j] += (at(i) += k[i] * delta) * q[i];
      output[j] /= std::sqrt(static_cast<double>(s.key_dim));
    }
    rms_scale(output, op.norm);
  }
  const Row gate = load_row(op.gate, row);
  for (size_t i = 0; i < y.size(); ++i) y[i] *= activate(op.gate_activation, gate[i]);
  store_row(op.y, row, y);
  // As if it were stored after each token, so that the results do not depend on where a prompt is cut.
  for (double& v : state) v = static_cast<float>(v);
}

}  // namespace

void execute(const DeltaNet& op, Fault& fault) {
  const Batch& batch = op.batch;
  for (int64_t s = 0; s < batch.state_slots.rows; ++s) {
    const int64_t first = int_at(batch.starts, 0, s);
    const int64_t end = int_at(batch.starts, 0, s + 1);
    const int64_t from = int_at(batch.state_slots, s, 0);
    const int64_t to = int_at(batch.state_slots, s, 1);
    if (!fault.check(first, end) || !fault.check(end - 1, op.y.rows) || !fault.check(from, op.states.rows) ||
        !fault.check(to, op.states.rows)) {
      continue;
    }
    Row state = int_at(batch.positions, 0, first) == 0 ? Row(op.states.cols) : load_row(op.states, from);
    for (int64_t row = first; row < end; ++row) {
      advance(op, row, state);
      const int64_t slot = end - row < batch.state_slots.cols ? int_at(batch.state_slots, s, end - row) : -1;
      if (slot >= 0 && fault.check(slot, op.states.rows)) store_row(op.states, slot, state);
    }
  }
}

}  // namespace bitmill::ref
