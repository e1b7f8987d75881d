// Gated DeltaNet for one head, token by token, so that no bit depends on where a prompt is cut.
#pragma once

#include "backends/cpu/kernels/rows.h"

namespace bitmill::cpu::BITMILL_LEVEL {

/// Columns of S never meet, so a strip of them stays in the first-level cache for a whole tile of tokens.
constexpr int kStripVectors = kLanes == 8 ? 2 : 4;  // with 16 registers, four would spill

/// One sweep over the strip updates it, reads it with the token's query, and reads it with the next token's key.
/// Replaces the strip's columns of v, which start at `column` of a row of `mixed`, by those of the output.
template <int Vectors>
void advance_strip(const DeltaHead& h, int64_t tokens, int64_t column, float* strip) {
  const int64_t dim = h.op->shape.key_dim, channels = h.channels();
  F recalled[Vectors] = {};
  for (int64_t i = 0; i < dim; ++i) {
    const F key = splat(h.mixed[dim + i]);
    BITMILL_UNROLL
    for (int j = 0; j < Vectors; ++j) recalled[j] = fma(load<F>(strip + (i * Vectors + j) * kLanes), key, recalled[j]);
  }
  for (int64_t t = 0; t < tokens; ++t) {
    float* row = h.mixed + t * channels;
    const float* next_keys = row + dim + (t + 1 < tokens ? channels : 0);
    const F decay = splat(h.decays[t]);
    F delta[Vectors], output[Vectors];
    BITMILL_UNROLL
    for (int j = 0; j < Vectors; ++j) {
      delta[j] = h.strengths[t] * fma(recalled[j], -decay, load<F>(row + column + j * kLanes));
      output[j] = recalled[j] = F{};
    }
    for (int64_t i = 0; i < dim; ++i) {
      const F query = splat(row[i]), key = splat(row[dim + i]), next_key = splat(next_keys[i]);
      BITMILL_UNROLL
      for (int j = 0; j < Vectors; ++j) {
        float* at = strip + (i * Vectors + j) * kLanes;
        const F s = fma(key, delta[j], load<F>(at) * decay);
        store(at, s);
        output[j] = fma(s, query, output[j]);
        recalled[j] = fma(s, next_key, recalled[j]);
      }
    }
    BITMILL_UNROLL
    for (int j = 0; j < Vectors; ++j) store(row + column + j * kLanes, output[j]);
  }
}

inline void scale_to_length(float* x, int64_t count, float length) {
  F squares{};
  for (int64_t i = 0; i < count; i += kLanes) squares = fma(load<F>(x + i), load<F>(x + i), squares);
  const float scale = length / std::sqrt(sum_across(squares)[0] + 1e-6F);
  for (int64_t i = 0; i < count; i += kLanes) store(x + i, load<F>(x + i) * scale);
}

inline void convolve(const DeltaHead& h, int64_t token) {
  const DeltaShape& s = h.op->shape;
  const int64_t channels = h.channels();
  const float* window = h.window + token * channels;
  float* row = h.mixed + token * channels;
  for (int64_t c = 0; c < channels; c += kLanes) {
    F sum{};
    for (int64_t at = c; at < s.taps * channels; at += channels)
      sum = fma(load<F>(window + at), load<F>(h.filter + at), sum);
    store(row + c, gated(sum, sum));
  }
  scale_to_length(row, s.key_dim, 1 / std::sqrt(static_cast<float>(s.key_dim)));
  scale_to_length(row + s.key_dim, s.key_dim, 1);
}

inline void delta_tile(const DeltaHead& h, int64_t first_row, int64_t tokens) {
  const DeltaNet& op = *h.op;
  const int64_t values = 2 * op.shape.key_dim, width = op.shape.value_dim;
  for (int64_t t = 0; t < tokens; ++t) convolve(h, t);
  for (int64_t column = 0; column < width;) {
    const bool wide = column + kStripVectors * kLanes <= width;
    (wide ? advance_strip<kStripVectors> : advance_strip<1>)(h, tokens, values + column,
                                                             h.matrix + column * op.shape.key_dim);
    column += wide ? kStripVectors * kLanes : kLanes;
  }
  for (int64_t t = 0; t < tokens; ++t) {
    float* output = h.mixed + t * h.channels() + values;
    rms_scale(op.norm, output, width);
    const Row gate = row_of(op.gate, first_row + t).from(h.index * width);
    const Row y = row_of(op.y, first_row + t).from(h.index * width);
    for (int64_t i = 0; i < width; i += kLanes) {
      store(y, i, width, load<F>(output + i) * activate(op.gate_activation, load(gate, i, width)));
    }
  }
}

}  // namespace bitmill::cpu::BITMILL_LEVEL
