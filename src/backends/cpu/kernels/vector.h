// Loads, stores and reductions, on top of a level's primitives.
#pragma once

namespace bitmill::cpu::BITMILL_LEVEL {

constexpr int kVectorBytes = 4 * kLanes;
constexpr int kCacheLine = 64;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class V>
BITMILL_INLINE V load(const void* p) {
  V v;
  std::memcpy(&v, p, sizeof v);
  return v;
}

template <class V>
BITMILL_INLINE void store(void* p, V v) {
  std::memcpy(p, &v, sizeof v);
}

// Subtracting zero, unlike adding it, changes no float and so costs nothing.
BITMILL_INLINE F splat(float value) { return value - F{}; }
BITMILL_INLINE I splat(int32_t value) { return value - I{}; }

BITMILL_INLINE F to_float(I v) { return __builtin_convertvector(v, F); }
BITMILL_INLINE F magnitude(F v) { return F(U(v) & 0x7FFFFFFFU); }

/// Adding this to a float below 2^22 in size rounds it to an integer, and leaves that in the mantissa's low bits.
constexpr float kRounder = 0x1.8p23F;
BITMILL_INLINE I rounded_bits(F with_rounder) { return I(U(with_rounder) - U(splat(kRounder))); }

/// Gives `b` if either is NaN.
template <class V>
BITMILL_INLINE V larger(V a, V b) {
  return a > b ? a : b;
}

template <class V>
BITMILL_INLINE V plus(V a, V b) {
  return a + b;
}

template <int... Lane>
BITMILL_INLINE I lane_numbers(std::integer_sequence<int, Lane...> /*lanes*/) {
  return I{Lane...};
}
BITMILL_INLINE I lane_numbers() { return lane_numbers(std::make_integer_sequence<int, kLanes>{}); }

template <int Distance, class V, int... Lane>
BITMILL_INLINE V exchange(V v, std::integer_sequence<int, Lane...> /*lanes*/) {
  return __builtin_shufflevector(v, v, (Lane ^ Distance)...);
}

/// Lane i takes lane i ^ Distance.
template <int Distance, class V>
BITMILL_INLINE V exchange(V v) {
  return exchange<Distance>(v, std::make_integer_sequence<int, kLanes>{});
}

// Both leave their result in every lane.
template <class V, int Distance = kLanes / 2>
BITMILL_INLINE V sum_across(V v) {
  if constexpr (Distance == 0) {
    return v;
  } else {
    return sum_across<V, Distance / 2>(v + exchange<Distance>(v));
  }
}

template <class V, int Distance = kLanes / 2>
BITMILL_INLINE V max_across(V v) {
  if constexpr (Distance == 0) {
    return v;
  } else {
    return max_across<V, Distance / 2>(larger(v, exchange<Distance>(v)));
  }
}

/// Merges two vectors: lanes whose `Distance` bit is clear get lanes of `a`, the others those of `b`. Each takes its
/// own lane's value, or with `Far` the one `Distance` away.
template <int Distance, bool Far, class V, int... Lane>
BITMILL_INLINE V merge(V a, V b, std::integer_sequence<int, Lane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, ((Lane & Distance ? kLanes : 0) + (Far ? Lane ^ Distance : Lane))...);
}

/// Lane i of the result combines all the lanes of `v[i]`: three instructions for each vector, however wide.
template <auto Combine, int Count = kLanes, class V>
BITMILL_INLINE V reduce_each(const V* v) {
  if constexpr (Count == 1) {
    return v[0];
  } else {
    constexpr auto kEveryLane = std::make_integer_sequence<int, kLanes>{};
    const V a = reduce_each<Combine, Count / 2>(v), b = reduce_each<Combine, Count / 2>(v + Count / 2);
    return Combine(merge<Count / 2, false>(a, b, kEveryLane), merge<Count / 2, true>(a, b, kEveryLane));
  }
}

constexpr int kStreamAhead = 512;  // bytes, in each of `kStreams`

/// Into the second-level cache. Any address is allowed.
BITMILL_INLINE void prefetch(const void* base, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset), 0, 2);
}

/// Into the first-level cache.
BITMILL_INLINE void prefetch_soon(const void* base, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset), 0, 3);
}

BITMILL_INLINE F load_bf16(const void* p) { return F(load_u16(p) << 16); }

BITMILL_INLINE void store_bf16(void* p, F v) {
  const U bits = U(v);
  const U nearest_even = bits + 0x7FFFU + (bits >> 16 & 1U);
  store_16(p, (I(magnitude(v)) > 0x7F800000 ? bits | 0x400000U : nearest_even) >> 16);
}

BITMILL_INLINE F load_as(DType type, const void* p) {
  return type == DType::f32 ? load<F>(p) : type == DType::f16 ? load_f16(p) : load_bf16(p);
}

BITMILL_INLINE void store_as(DType type, void* p, F v) {
  if (type == DType::f32) {
    store(p, v);
  } else if (type == DType::f16) {
    store_f16(p, v);
  } else {
    store_bf16(p, v);
  }
}

[[gnu::noinline]] inline F load_tail(Row row, int64_t count) {
  std::byte padded[kVectorBytes] = {};
  std::memcpy(padded, row.data, count * size_of(row.dtype));
  return load_as(row.dtype, padded);
}

[[gnu::noinline]] inline void store_tail(Row row, int64_t count, F v) {
  std::byte padded[kVectorBytes];
  store_as(row.dtype, padded, v);
  std::memcpy(row.data, padded, count * size_of(row.dtype));
}

/// The vector at column `i` of a row of `end` columns. Lanes past the end read as zero, and are not written.
BITMILL_INLINE F load(Row row, int64_t i, int64_t end) {
  return i + kLanes <= end ? load_as(row.dtype, row.from(i).data) : load_tail(row.from(i), end - i);
}

BITMILL_INLINE void store(Row row, int64_t i, int64_t end, F v) {
  if (i + kLanes <= end) {
    store_as(row.dtype, row.from(i).data, v);
  } else {
    store_tail(row.from(i), end - i, v);
  }
}

/// `v`, with `filler` in the lanes past the end.
BITMILL_INLINE F pad(F v, int64_t i, int64_t end, float filler) {
  return i + kLanes <= end ? v : lane_numbers() < static_cast<int32_t>(end - i) ? v : splat(filler);
}

}  // namespace bitmill::cpu::BITMILL_LEVEL
