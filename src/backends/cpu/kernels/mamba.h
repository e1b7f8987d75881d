// The short convolution and Mamba 2's scan, token by token, so that no bit depends on where a prompt is cut.
#pragma once

#include "backends/cpu/kernels/delta.h"

namespace bitmill::cpu::BITMILL_LEVEL {

inline void short_conv(const ShortConv& op, int64_t channel, int64_t count, int64_t first, int64_t end, float* window) {
  const int64_t kept = op.filter.rows - 1;
  const auto own = [&](const Tensor& tensor, int64_t row) {
    return tensor ? row_of(tensor, row).from(channel) : Row{};
  };
  const Row bias = own(op.bias, 0), filter = own(op.filter, 0), history{window};
  for (int64_t row = first; row < end; ++row) {
    const Row x = own(op.x, row), input_gate = own(op.input_gate, row), output_gate = own(op.output_gate, row);
    const Row y = own(op.y, row);
    for (int64_t i = 0; i < count; i += kLanes) {
      F newer = load(x, i, count);
      if (input_gate) newer *= load(input_gate, i, count);
      F sum = fma(newer, load(filter.from(kept * op.filter.stride), i, count), bias ? load(bias, i, count) : F{});
      for (int64_t tap = kept - 1; tap >= 0; --tap) {
        const F input = load(history.from(tap * count), i, count);
        sum = fma(input, load(filter.from(tap * op.filter.stride), i, count), sum);
        store(history.from(tap * count), i, count, newer);
        newer = input;
      }
      sum = activate(op.activation, sum);
      store(y, i, count, output_gate ? sum * load(output_gate, i, count) : sum);
    }
  }
}

/// What a tile of consecutive tokens gives one head.
struct MambaTile {
  static constexpr int kTokens = 32;

  int64_t first = 0;
  int64_t tokens = 0;
  float skip = 0;
  float steps[kTokens] = {};
  float decays[kTokens] = {};
};

/// The strip is [state_dim][Vectors * kLanes], for the elements of x from `column` on. It stays in the first-level
/// cache for the whole tile, and one sweep both updates and reads it.
template <int Vectors>
void scan_strip(const Mamba2& op, const MambaTile& tile, int64_t column, float* strip) {
  const MambaShape& s = op.shape;
  const int64_t dim = s.state_dim;
  for (int64_t t = 0; t < tile.tokens; ++t) {
    const auto* row = static_cast<const float*>(row_of(op.xbc, tile.first + t).data);
    const float* b = row + s.width() + column / s.group_width() * dim;
    const float* c = b + s.groups * dim;
    const F decay = splat(tile.decays[t]);
    F input[Vectors], output[Vectors];
    BITMILL_UNROLL
    for (int j = 0; j < Vectors; ++j) {
      const F x = load<F>(row + column + j * kLanes);
      input[j] = x * tile.steps[t];
      output[j] = x * tile.skip;
    }
    for (int64_t n = 0; n < dim; ++n) {
      const F writes = splat(b[n]), reads = splat(c[n]);
      BITMILL_UNROLL
      for (int j = 0; j < Vectors; ++j) {
        float* at = strip + (n * Vectors + j) * kLanes;
        const F cell = fma(writes, input[j], load<F>(at) * decay);
        store(at, cell);
        output[j] = fma(cell, reads, output[j]);
      }
    }
    float* y = static_cast<float*>(row_of(op.y, tile.first + t).data) + column;
    BITMILL_UNROLL
    for (int j = 0; j < Vectors; ++j) store(y + j * kLanes, output[j]);
  }
}

inline void mamba_head(const Mamba2& op, int64_t head, int64_t first, int64_t end, float* state) {
  const auto of_head = [&](const Tensor& tensor, int64_t row) {
    return static_cast<const float*>(row_of(tensor, row).data)[head];
  };
  const int64_t width = op.shape.head_dim;
  for (MambaTile tile{.first = first, .skip = of_head(op.skip, 0)}; tile.first < end; tile.first += tile.tokens) {
    tile.tokens = std::min<int64_t>(MambaTile::kTokens, end - tile.first);
    for (int64_t t = 0; t < tile.tokens; ++t) tile.steps[t] = of_head(op.step, tile.first + t);
    for (int64_t t = 0; t < tile.tokens; t += kLanes) {
      const F steps = softplus(load<F>(tile.steps + t) + of_head(op.step_bias, 0));
      store(tile.steps + t, steps);
      store(tile.decays + t, exp(steps * of_head(op.decay_rate, 0), -40));  // less would leave subnormal numbers
    }
    for (int64_t column = 0; column < width;) {
      const bool wide = column + kStripVectors * kLanes <= width;
      (wide ? scan_strip<kStripVectors> : scan_strip<1>)(op, tile, head * width + column,
                                                         state + column * op.shape.state_dim);
      column += wide ? kStripVectors * kLanes : kLanes;
    }
  }
}

}  // namespace bitmill::cpu::BITMILL_LEVEL
