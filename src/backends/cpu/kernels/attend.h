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
  // One row of two vectors would wait for each of its own sums.
  for (; rows == 1 && width >= 4 * kLanes; width -= 4 * kLanes, m.b += 4 * m.b_between, m.c += 4 * kLanes) {
    multiply_rows<Type, 1, 4>(m, m.a, m.c);
  }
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

BITMILL_INLINE int32_t token_of(int64_t key, int64_t page_start) {
  return static_cast<int32_t>(std::clamp<int64_t>(key - page_start, 0, kPageTokens));
}

/// A bit for each token of the page that the row sees.
inline uint32_t tokens_seen(const QueryBlock& block, int64_t row, int64_t page_start) {
  const auto before = [&](int64_t key) { return (uint64_t{1} << token_of(key, page_start)) - 1; };
  const auto within = static_cast<uint32_t>(before(block.end_keys[row]) & ~before(block.first_keys[row]));
  if (block.chosen == nullptr) return within;
  return within & block.chosen[(page_start / kPageTokens * block.rows + row) / block.group];
}

/// The tokens that a row does not see may hold NaN, so they are selected away, never multiplied by zero.
BITMILL_INLINE F where_seen(uint32_t seen, int vector, F value, float otherwise) {
  if (seen == ~0U) return value;
  return ((U{} + (seen >> vector * kLanes)) >> U(lane_numbers()) & 1U) != 0U ? value : splat(otherwise);
}

/// Turns the scores of up to `kLanes` rows into weights for the values, and moves their softmax on. The rows go through
/// each phase together, since one alone is a single long chain. In a `Plain` page all see every score as it is.
template <bool Plain>
void weigh(const QueryBlock& block, int64_t first_row, int64_t rows, const HeadPage& page, int64_t page_start) {
  float* const scores = block.scores + first_row * kPageTokens;
  float* const maxima = block.maxima + first_row;
  const bool is_biased = !Plain && block.variant->relative_bias.data != nullptr;
  uint32_t seen[kLanes] = {};
  F highs[kLanes];
  F factors[kPageVectors];
  BITMILL_UNROLL for (int v = 0; v < kPageVectors; ++v) factors[v] =
      block.scale * load<F>(page.key_scales + v * kLanes);
  BITMILL_UNROLL for (F& high : highs) high = F{};
  for (int64_t r = 0; r < rows; ++r) {
    float biases[kPageTokens];
    if (is_biased) load_biases(block, first_row + r, page_start, biases);
    if constexpr (!Plain) seen[r] = tokens_seen(block, first_row + r, page_start);
    F high = splat(maxima[r]);
    BITMILL_UNROLL for (int v = 0; v < kPageVectors; ++v) {
      F score = load<F>(scores + r * kPageTokens + v * kLanes) * factors[v];
      if constexpr (!Plain) {
        score = change_score(*block.variant, score);
        score = where_seen(seen[r], v, is_biased ? score + load<F>(biases + v * kLanes) : score, -kInfinity);
      }
      store(scores + r * kPageTokens + v * kLanes, score);
      high = larger(score, high);
    }
    highs[r] = high;
  }

  float highest[kLanes];
  store(highest, reduce_each<larger<F>>(highs));
  for (int64_t r = 0; r < rows; ++r) {
    if (highest[r] <= maxima[r]) continue;
    const F fade = exp(splat(maxima[r] - highest[r]), kNegligibleScore);
    float* output = block.outputs + (first_row + r) * block.dim;
    float* total = block.totals + (first_row + r) * kMaxLanes;
    for (int64_t i = 0, dim = block.dim; i < dim; i += kLanes) store(output + i, load<F>(output + i) * fade);
    store(total, load<F>(total) * fade);
    maxima[r] = highest[r];
  }

  BITMILL_UNROLL for (int v = 0; v < kPageVectors; ++v) factors[v] = load<F>(page.value_scales + v * kLanes);
  float* totals = block.totals + first_row * kMaxLanes;
  for (int64_t r = 0; r < rows; ++r, totals += kMaxLanes) {
    F total = load<F>(totals);
    BITMILL_UNROLL for (int v = 0; v < kPageVectors; ++v) {
      float* at = scores + r * kPageTokens + v * kLanes;
      const F weight = exp(load<F>(at) - highest[r], kNegligibleScore);
      total += weight;
      store(at, where_seen(Plain ? ~0U : seen[r], v, weight * factors[v], 0));
    }
    store(totals, total);
  }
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
  const auto token = [&](int64_t key) { return token_of(key, page_start); };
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
  const bool is_plain = token(block.first_keys[end_row - 1]) == 0 && token(block.end_keys[first_row]) == kPageTokens &&
                        block.chosen == nullptr && block.variant->soft_cap == 0 &&
                        block.variant->relative_bias.data == nullptr;
  for (int64_t row = first_row; row < end_row; row += kLanes) {
    (is_plain ? weigh<true> : weigh<false>)(block, row, std::min<int64_t>(kLanes, end_row - row), page, page_start);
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
