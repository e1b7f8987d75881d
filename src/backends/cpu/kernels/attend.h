// One page of flash attention. Keys are stored transposed, so scores come out a token to a lane.
#pragma once

#include "backends/cpu/kernels/float_product.h"
#include "backends/cpu/kernels/functions.h"

namespace bitmill::cpu::BITMILL_LEVEL {

constexpr int kPageVectors = kPageTokens / kLanes;
/// A weight below e to this power changes no sum, and its products could be subnormal, which is slow.
constexpr float kNegligibleScore = -40;

template <Encoding Type>
void multiply_cached(FloatBlock m, int64_t rows, int64_t width) {
  m.b_stride = width * bytes_of(Type);
  m.b_between = kLanes * bytes_of(Type);
  for (; width >= 2 * kLanes; width -= 2 * kLanes, m.b += 2 * m.b_between, m.c += 2 * kLanes) {
    multiply_block<Type, 2>(m, rows);
  }
  if constexpr (kLanes == 16) {  // Heads are multiples of 16.
    if (width > 0) multiply_block<Type, 1>(m, rows);
  }
}

/// c += a b, where b is [depth][width] in the cache.
inline void multiply_cached(FloatBlock m, int64_t rows, int64_t width, Encoding type, float* widened) {
  if (rows > kRowsWithoutWidening) {
    widen(type, m.b, m.depth * width / kLanes, splat(1.0F), reinterpret_cast<F*>(widened));
    m.b = reinterpret_cast<const std::byte*>(widened);
    multiply_cached<Encoding::f32>(m, rows, width);
  } else if (type == Encoding::f16) {
    multiply_cached<Encoding::f16>(m, rows, width);
  } else {
    multiply_cached<Encoding::twos_complement>(m, rows, width);
  }
}

inline F change_score(const AttentionVariant& variant, F score) {
  return variant.soft_cap == 0 ? score : variant.soft_cap * activate_rarer(Activation::tanh, score / variant.soft_cap);
}

/// What a row adds to its scores for the page whose first key is `page_start`.
inline void load_biases(const QueryBlock& block, int64_t row, int64_t page_start, float* biases) {
  const int64_t head = block.first_head + row % block.group;
  const int64_t distance = page_start - block.position - row / block.group;
  for (int64_t i = 0; i < kPageTokens; ++i) biases[i] = block.variant->bias(head, distance + i);
}

/// Turns a row's scores into weights for the values, of which it sees tokens [first, end), and moves its softmax on.
/// The other tokens may hold NaN, so they are selected away, never multiplied by zero.
inline void weigh(const QueryBlock& block, int64_t row, const HeadPage& page, int64_t page_start, int32_t first,
                  int32_t end) {
  float* scores = block.scores + row * kPageTokens;
  const int64_t word = (page_start / kPageTokens * block.rows + row) / block.group;
  const uint32_t chosen = block.chosen != nullptr ? block.chosen[word] : ~0U;
  const bool sees_all = first == 0 && end == kPageTokens && chosen == ~0U;
  const auto seen = [&](int v, F value, float otherwise) __attribute__((always_inline)) {
    if (sees_all) return value;
    const U token = U(lane_numbers() + (v * kLanes - first));
    const U is_chosen = (U{} + (chosen >> v * kLanes)) >> U(lane_numbers()) & 1U;
    return ((token < static_cast<uint32_t>(end - first)) & (is_chosen != 0U)) ? value : splat(otherwise);
  };
  const bool is_biased = block.variant->relative_bias.data != nullptr;
  float biases[kPageTokens];
  if (is_biased) load_biases(block, row, page_start, biases);
  F values[kPageVectors];
  F highest = splat(block.maxima[row]);
  BITMILL_UNROLL for (int v = 0; v < kPageVectors; ++v) {
    const F score = load<F>(scores + v * kLanes) * block.scale * load<F>(page.key_scales + v * kLanes);
    const F changed = change_score(*block.variant, score);
    values[v] = seen(v, is_biased ? changed + load<F>(biases + v * kLanes) : changed, -kInfinity);
    highest = larger(values[v], highest);
  }
  highest = max_across(highest);
  F total = load<F>(block.totals + row * kMaxLanes);
  if (highest[0] > block.maxima[row]) {
    const F fade = exp(block.maxima[row] - highest, kNegligibleScore);
    float* output = block.outputs + row * block.dim;
    for (int64_t i = 0; i < block.dim; i += kLanes) store(output + i, load<F>(output + i) * fade);
    total *= fade;
    block.maxima[row] = highest[0];
  }
  BITMILL_UNROLL for (int v = 0; v < kPageVectors; ++v) {
    const F weight = exp(values[v] - highest, kNegligibleScore);
    total += weight;
    store(scores + v * kLanes, seen(v, weight * load<F>(page.value_scales + v * kLanes), 0));
  }
  store(block.totals + row * kMaxLanes, total);
}

/// Swaps the blocks of `Distance` on either side of the diagonal, and then those within each block.
template <int Distance = kLanes / 2>
BITMILL_INLINE void transpose_lanes(F (&rows)[kLanes]) {
  if constexpr (Distance > 0) {
    const I is_right = (lane_numbers() & Distance) != 0;
    BITMILL_UNROLL for (int r = 0; r < kLanes; ++r) {
      if ((r & Distance) != 0) continue;
      const F upper = rows[r], lower = rows[r + Distance];
      rows[r] = is_right ? exchange<Distance>(lower) : upper;
      rows[r + Distance] = is_right ? lower : exchange<Distance>(upper);
    }
    transpose_lanes<Distance / 2>(rows);
  }
}

/// The values of a latent cache, as [token][width], from its keys, which are f16 [dim][token].
inline void transpose_latents(const std::byte* keys, int64_t width, float* values) {
  for (int64_t d = 0; d < width; d += kLanes) {
    for (int token = 0; token < kPageTokens; token += kLanes) {
      F rows[kLanes];
      BITMILL_UNROLL for (int r = 0; r < kLanes; ++r) {
        rows[r] = load_numbers<Encoding::f16>(keys + ((d + r) * kPageTokens + token) * 2);
      }
      transpose_lanes(rows);
      BITMILL_UNROLL for (int r = 0; r < kLanes; ++r) store(values + (token + r) * width + d, rows[r]);
    }
  }
}

inline float index_score(const float* queries, int64_t heads, int64_t dim, const uint16_t* key) {
  float total = 0;
  for (const float* head = queries; head < queries + heads * dim; head += dim) {
    F dot{};
    for (int64_t d = 0; d < dim; d += kLanes) {
      dot = fma(load<F>(head + d), load_numbers<Encoding::f16>(reinterpret_cast<const std::byte*>(key + d)), dot);
    }
    total += larger(sum_across(dot), F{})[0];
  }
  return total;
}

inline void attend(const QueryBlock& block, const HeadPage& page, int64_t page_start) {
  const auto token = [&](int64_t key) {
    return static_cast<int32_t>(std::clamp<int64_t>(key - page_start, 0, kPageTokens));
  };
  // The rows that see anything of this page are consecutive, and so are the tokens that they see.
  int64_t first_row = 0;
  int64_t end_row = block.rows;
  while (first_row < end_row && token(block.end_keys[first_row]) == 0) ++first_row;
  while (first_row < end_row && token(block.first_keys[end_row - 1]) == kPageTokens) --end_row;
  const int64_t rows = end_row - first_row;
  if (rows == 0) return;
  const Encoding type = page.type == KvType::int8 ? Encoding::twos_complement : Encoding::f16;
  const int64_t dim = block.dim;
  float* scores = block.scores + first_row * kPageTokens;

  std::memset(scores, 0, rows * kPageTokens * sizeof(float));
  multiply_cached({.a = block.queries + first_row * dim,
                   .a_stride = dim,
                   .b = page.keys,
                   .depth = dim,
                   .c = scores,
                   .c_stride = kPageTokens,
                   .fetch_ahead = page.next},
                  rows, kPageTokens, type, block.widened);
  for (int64_t row = first_row; row < end_row; ++row) {
    weigh(block, row, page, page_start, token(block.first_keys[row]), token(block.end_keys[row]));
  }
  const int32_t first = token(block.first_keys[first_row]);
  FloatBlock sums{.a = scores + first,
                  .a_stride = kPageTokens,
                  .depth = token(block.end_keys[end_row - 1]) - first,
                  .c = block.outputs + first_row * dim,
                  .c_stride = dim};
  if (page.values == nullptr) {
    transpose_latents(page.keys, block.value_dim, block.widened);
    sums.b = reinterpret_cast<const std::byte*>(block.widened + first * block.value_dim);
    return multiply_cached<Encoding::f32>(sums, rows, block.value_dim);
  }
  sums.b = page.values + first * dim * bytes_of(type);
  sums.fetch_ahead = page.next;
  multiply_cached(sums, rows, dim, type, block.widened);
}

}  // namespace bitmill::cpu::BITMILL_LEVEL
