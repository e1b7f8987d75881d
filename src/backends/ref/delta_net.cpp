// Gated DeltaNet. A state holds each head's S, [key_dim][value_dim], and then the last rows of qkv, oldest first.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/ref/states.h"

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
    const double decay = std::exp(rates[head] * activate(Activation::softplus, decays[head] + biases[head]));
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
}

}  // namespace

void execute(const DeltaNet& op, Fault& fault) {
  for_each_token(op.batch, op.states, fault, [&](int64_t row, Row& state) { advance(op, row, state); });
}

}  // namespace bitmill::ref
