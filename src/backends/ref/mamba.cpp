// The short convolution, whose state is its last inputs, oldest first; and Mamba 2, whose state is [width][state_dim].
#include <algorithm>
#include <cmath>

#include "backends/ref/states.h"

namespace bitmill::ref {

void execute(const ShortConv& op, Fault& fault) {
  const int64_t channels = op.x.cols;
  for_each_token(op.batch, op.states, fault, [&](int64_t row, Row& window) {
    const Row x = load_row(op.x, row);
    const Row input_gate = load_row_or(op.input_gate, row, channels, 1);
    const Row output_gate = load_row_or(op.output_gate, row, channels, 1);
    for (int64_t c = 0; c < channels; ++c) window.push_back(x[c] * input_gate[c]);
    Row y = load_row_or(op.bias, 0, channels, 0);
    for (int64_t tap = 0; tap < op.filter.rows; ++tap) {
      const Row filter = load_row(op.filter, tap);
      for (int64_t c = 0; c < channels; ++c) y[c] += filter[c] * window[tap * channels + c];
    }
    for (int64_t c = 0; c < channels; ++c) y[c] = activate(op.activation, y[c]) * output_gate[c];
    store_row(op.y, row, y);
    window.erase(window.begin(), window.begin() + channels);
  });
}

void execute(const Mamba2& op, Fault& fault) {
  const MambaShape& s = op.shape;
  const Row rates = load_row(op.decay_rate, 0);
  const Row biases = load_row(op.step_bias, 0);
  const Row skips = load_row(op.skip, 0);
  for_each_token(op.batch, op.states, fault, [&](int64_t row, Row& state) {
    const Row xbc = load_row(op.xbc, row);
    const Row steps = load_row(op.step, row);
    const Row gate = load_row(op.gate, row);
    Row y(s.width());
    for (int64_t i = 0; i < s.width(); ++i) {
      const int64_t head = i / s.head_dim;
      const double step = activate(Activation::softplus, steps[head] + biases[head]);
      const double decay = std::exp(rates[head] * step);
      const double* b = &xbc[s.width() + i / s.group_width() * s.state_dim];
      const double* c = b + s.groups * s.state_dim;
      double output = skips[head] * xbc[i];
      for (int64_t n = 0; n < s.state_dim; ++n) {
        double& cell = state[i * s.state_dim + n];
        cell = decay * cell + step * xbc[i] * b[n];
        output += cell * c[n];
      }
      y[i] = output * activate(Activation::silu, gate[i]);
    }
    for (int64_t first = 0; first < s.width(); first += s.group_width()) {
      rms_scale(std::span(y).subspan(first, s.group_width()),
                {op.norm.weight.col_range(first, s.group_width()), op.norm.eps});
    }
    store_row(op.y, row, y);
  });
}

}  // namespace bitmill::ref
