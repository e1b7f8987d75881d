// What the lanes of a warp do together: shuffles, votes and matrix products. Every lane must take part.
#pragma once

#include "gpu/lang/pointer.h"

namespace bitmill::gpu {

template <class Result, class First, class... Rest>
Val<Result> across_warp(ir::Op op, Where where, Val<First> first, Val<Rest>... rest) {
  const ir::Inst inst{.op = op, .src = {first.raw(), rest.raw()...}, .where = where};
  return {first.recorder(), first.recorder()->produce(inst, kTypeOf<Result>, 1)[0]};
}

/// The value of lane `source`.
template <class T>
Val<T> shuffle(Val<T> value, U32 source, Where where = Where::current()) {
  return value.raw().is_constant() ? value : across_warp<T>(ir::Op::shuffle, where, value, source);
}

/// The value of lane `lane ^ mask`.
template <class T>
Val<T> shuffle_xor(Val<T> value, U32 mask, Where where = Where::current()) {
  return value.raw().is_constant() ? value : across_warp<T>(ir::Op::shuffle_xor, where, value, mask);
}

inline U32 ballot(Bool vote, Where where = Where::current()) {
  return across_warp<uint32_t>(ir::Op::ballot, where, vote);
}

/// The lanes that a reduction joins: `count` of them, `stride` apart. Both are powers of two.
struct Lanes {
  int count = kWarpSize;
  int stride = 1;
};

template <class T, class Combine>
Val<T> reduce_lanes(Val<T> value, Lanes lanes, ir::Op whole_warp, Combine combine, Where where) {
  if (std::is_integral_v<T> && lanes.count == kWarpSize) return across_warp<T>(whole_warp, where, value);
  for (int step = 1; step < lanes.count; step *= 2) {
    value = combine(value, shuffle_xor(value, step * lanes.stride, where));
  }
  return value;
}

// Every joined lane gets the same result.
template <class T>
Val<T> warp_sum(Val<T> value, Lanes lanes = {}, Where where = Where::current()) {
  return reduce_lanes(value, lanes, ir::Op::warp_add, [](Val<T> a, Val<T> b) { return a + b; }, where);
}
template <class T>
Val<T> warp_max(Val<T> value, Lanes lanes = {}, Where where = Where::current()) {
  return reduce_lanes(value, lanes, ir::Op::warp_max, [](Val<T> a, Val<T> b) { return max(a, b); }, where);
}
template <class T>
Val<T> warp_min(Val<T> value, Lanes lanes = {}, Where where = Where::current()) {
  return reduce_lanes(value, lanes, ir::Op::warp_min, [](Val<T> a, Val<T> b) { return min(a, b); }, where);
}

// Fragments, for lane = 4 g + t. A register holds two 16-bit or four 8-bit elements that are adjacent in k.
//   a[0], a[1]: rows g and g + 8, the t-th register's worth of the first half of k; a[2], a[3]: of the second half
//   b[0], b[1]: column g, likewise for the two halves of k
//   c[0], c[1]: row g, columns 2t and 2t + 1; c[2], c[3]: row g + 8

/// c + a b for 16x16 by 16x8, in f16 or bf16.
Vals<float> mma(const Vals<uint32_t>& a, const Vals<uint32_t>& b, const Vals<float>& c,
                ir::MmaKind kind = ir::MmaKind::f16, Where where = Where::current());
/// c + a b for 16x32 unsigned bytes by 32x8 signed bytes.
Vals<int32_t> mma(const Vals<uint32_t>& a, const Vals<uint32_t>& b, const Vals<int32_t>& c,
                  Where where = Where::current());

/// Loads 1, 2 or 4 matrices of 8x8 16-bit elements from shared memory. Lane 8 i + r points at row r of matrix i.
/// Result i is that matrix's elements (g, 2t) and (g, 2t + 1), or with `transposed` (2t, g) and (2t + 1, g).
Vals<uint32_t> load_matrices(Bytes row, int count, bool transposed = false, Where where = Where::current());

}  // namespace bitmill::gpu
