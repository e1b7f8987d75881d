// Kernels that work along one row.
#pragma once

#include "backends/cpu/kernels/functions.h"

namespace bitmill::cpu::BITMILL_LEVEL {

/// A sum over a row of any length. Each lane restarts every few hundred terms, which keeps the rounding error flat.
class RowSum {
 public:
  BITMILL_INLINE void add(int64_t i, F v) {
    if (i % 4096 == 0) {
      earlier_ += recent_;
      recent_ = F{};
    }
    recent_ += v;
  }
  [[nodiscard]] BITMILL_INLINE float total() const { return sum_across(earlier_ + recent_)[0]; }

 private:
  F earlier_{};
  F recent_{};
};

inline void convert(Row from, Row to, int64_t count) {
  if (from.dtype == to.dtype) {
    std::memcpy(to.data, from.data, count * size_of(to.dtype));
    return;
  }
  for (int64_t i = 0; i < count; i += kLanes) store(to, i, count, load(from, i, count));
}

inline float inverse_rms(Row x, int64_t count, float eps) {
  RowSum squares;
  for (int64_t i = 0; i < count; i += kLanes) {
    const F v = load(x, i, count);
    squares.add(i, v * v);
  }
  return 1 / std::sqrt(squares.total() / static_cast<float>(count) + eps);
}

inline void rms_scale(const RmsScale& norm, float* values, int64_t count) {
  const Row x{values};
  const Row weight{norm.weight.data};
  const float scale = inverse_rms(x, count, norm.eps);
  for (int64_t i = 0; i < count; i += kLanes) store(x, i, count, load(x, i, count) * scale * load(weight, i, count));
}

inline void elementwise(const Elementwise& op, int64_t row, int64_t first, int64_t count) {
  const Row a = row_of(op.a, row), b = row_of(op.b, row), c = row_of(op.c, row), y = row_of(op.y, row);
  const int64_t end = first + count;
  const bool clamps = op.lowest > -__builtin_inff() || op.highest < __builtin_inff();
  for (int64_t i = first; i < end; i += kLanes) {
    const F input = op.a_repeat == 1 ? load(a, i, end) : splat(load(a, i / op.a_repeat, op.a.cols)[0]);
    F v = op.scale * activate(op.activation, op.input_scale * input);
    if (b) v *= load(b, i, end);
    if (c) v += load(c, i, end);
    if (clamps) v = v < op.lowest ? F{} + op.lowest : v > op.highest ? F{} + op.highest : v;
    store(y, i, end, v);
  }
}

inline void subtract_mean(Row x, int64_t count) {
  RowSum sum;
  for (int64_t i = 0; i < count; i += kLanes) sum.add(i, load(x, i, count));
  const float mean = sum.total() / static_cast<float>(count);
  for (int64_t i = 0; i < count; i += kLanes) store(x, i, count, load(x, i, count) - mean);
}

inline void norm(const Norm& op, int64_t row, float* scratch) {
  const int64_t n = op.x.cols;
  const Row s{scratch};
  convert(row_of(op.x, row), s, n);
  const Row addend = row_of(op.addend, row), addend_scale = row_of(op.addend_scale, 0);
  for (int64_t i = 0; addend && i < n; i += kLanes) {
    store(s, i, n, fma(load(addend, i, n), addend_scale ? load(addend_scale, i, n) : splat(1.0F), load(s, i, n)));
  }
  if (op.sum) convert(s, row_of(op.sum, row), n);
  if (op.centered) {
    subtract_mean(s, n);
    subtract_mean(s, n);  // What rounding left of a mean far larger than the spread.
  }
  const float scale = inverse_rms(s, n, op.eps);
  const Row weight = row_of(op.weight, 0), bias = row_of(op.bias, 0), y = row_of(op.y, row);
  for (int64_t i = 0; i < n; i += kLanes) {
    F v = load(s, i, n) * scale;
    if (weight) v *= load(weight, i, n);
    if (bias) v += load(bias, i, n);
    store(y, i, n, v);
  }
}

/// NaN counts as minus infinity.
inline float maximum(Row x, int64_t count) {
  F best = splat(-kInfinity);
  for (int64_t i = 0; i < count; i += kLanes) best = larger(pad(load(x, i, count), i, count, -kInfinity), best);
  return max_across(best)[0];
}

inline void softmax(const Softmax& op, int64_t row, float* scratch) {
  const int64_t n = op.x.cols;
  const Row x = row_of(op.x, row), y = row_of(op.y, row), powers{scratch};
  const float highest = maximum(x, n);
  RowSum sum;
  for (int64_t i = 0; i < n; i += kLanes) {
    const F power = pad(exp(load(x, i, n) - highest), i, n, 0);
    store(powers, i, n, power);
    sum.add(i, power);
  }
  const float scale = 1 / sum.total();
  for (int64_t i = 0; i < n; i += kLanes) store(y, i, n, load(powers, i, n) * scale);
}

inline int64_t argmax(Row x, int64_t count) {
  constexpr int64_t kStretch = 1024;
  float best = -kInfinity;
  int64_t best_stretch = -1;
  for (int64_t first = 0; first < count; first += kStretch) {
    const float highest = maximum(x.from(first), std::min(kStretch, count - first));
    if (highest > best) {
      best = highest;
      best_stretch = first;
    }
  }
  if (best_stretch < 0) return 0;
  for (int64_t i = best_stretch;; i += kLanes) {
    const F v = load(x, i, count);
    for (int lane = 0; lane < kLanes; ++lane) {
      if (v[lane] == best) return i + lane;
    }
  }
}

inline bool all_finite(Row x, int64_t count) {
  F zeros{};  // an infinity times zero is NaN, like NaN itself
  for (int64_t i = 0; i < count; i += kLanes) zeros += pad(load(x, i, count), i, count, 0) * 0.0F;
  return sum_across(zeros)[0] == 0;
}

inline void angles(const Rotation& rotation, int32_t position, float* cosines, float* sines) {
  const int64_t pairs = rotation.frequencies.cols;
  for (int64_t i = 0; i < pairs; i += kLanes) {
    const CosSin turn = cos_sin(static_cast<float>(position) * load(Row{rotation.frequencies.data}, i, pairs));
    store(cosines + i, turn.cos * rotation.magnitude);
    store(sines + i, turn.sin * rotation.magnitude);
  }
}

inline void rotate(const Rotation& rotation, const float* cosines, const float* sines, float* head) {
  const int64_t pairs = rotation.frequencies.cols;
  if (rotation.adjacent) {
    for (int64_t i = 0; i < pairs; ++i) {
      const float a = head[2 * i], b = head[2 * i + 1];
      head[2 * i] = a * cosines[i] - b * sines[i];
      head[2 * i + 1] = b * cosines[i] + a * sines[i];
    }
    return;
  }
  const Row low{head}, high{head + pairs};
  for (int64_t i = 0; i < pairs; i += kLanes) {
    const F a = load(low, i, pairs), b = load(high, i, pairs);
    store(low, i, pairs, a * load<F>(cosines + i) - b * load<F>(sines + i));
    store(high, i, pairs, b * load<F>(cosines + i) + a * load<F>(sines + i));
  }
}

/// The whole panels of a layer with no gate, into f32. With no call between them, the activations' long chains overlap.
/// Returns how many outputs it has written.
template <Activation Kind>
BITMILL_INLINE int64_t finish_panels(const Epilogue& e) {
  const auto* bias = static_cast<const float*>(e.bias.data);
  auto* y = static_cast<float*>(e.y.data);
  int64_t i = 0;
  for (const float* sums = e.sums; i + kPanelTiles * kLanes <= e.count; sums += e.panel_stride) {
    BITMILL_UNROLL for (int r = 0; r < kPanelTiles; ++r, i += kLanes) {
      F v = load<F>(sums + r * kLanes) * e.scale;
      if (bias != nullptr) v += load<F>(bias + i);
      if constexpr (Kind == Activation::gelu_erf) v = gelu_erf(v);
      if constexpr (Kind == Activation::gelu_tanh) v = gelu_tanh(v);
      store(y + i, e.accumulate ? v + load<F>(y + i) : v);
    }
  }
  return i;
}

inline void finish(const Epilogue& step) {
  const Epilogue e = step;  // A copy, which the stores below cannot be taken to change.
  int64_t i = 0;
  if (!e.gated && e.y.dtype == DType::f32) {
    if (e.activation == Activation::none) i = finish_panels<Activation::none>(e);
    if (e.activation == Activation::gelu_erf) i = finish_panels<Activation::gelu_erf>(e);
    if (e.activation == Activation::gelu_tanh) i = finish_panels<Activation::gelu_tanh>(e);
  }
  for (int64_t tile = i / kLanes; i < e.count; i += kLanes, tile += e.gated ? kPanelTiles : 1) {
    const float* sums = e.sums + (tile >> 1) * e.panel_stride + (tile & 1) * kLanes;
    F v = load<F>(sums) * e.scale;
    if (e.bias) v += load(e.bias, i, e.count);
    const F limit = splat(e.clamp.limit);
    v = activate(e.activation, e.clamp ? (v > limit ? limit : v) : v);
    if (e.gated) {
      F up = load<F>(sums + kLanes) * e.up_scale;
      if (e.up_bias) up += load(e.up_bias, i, e.count);
      v *= e.clamp ? (up > limit ? limit : larger(-limit, up)) + e.clamp.up_offset : up;
    }
    if (e.accumulate) v += load(e.y, i, e.count);
    store(e.y, i, e.count, v);
  }
}

}  // namespace bitmill::cpu::BITMILL_LEVEL
