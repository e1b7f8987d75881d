// What AVX2 has in common with and without AVX-VNNI: everything but the dot product.
#pragma once

namespace bitmill::cpu::BITMILL_LEVEL {

constexpr int kLanes = 8;
constexpr bool kFusedFma = true;
constexpr bool kLooksUpHalves = false;

using F = float __attribute__((vector_size(32)));
using I = int32_t __attribute__((vector_size(32)));
using U = uint32_t __attribute__((vector_size(32)));

BITMILL_INLINE __m128i load_128(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
BITMILL_INLINE void store_128(void* p, __m128i v) { _mm_storeu_si128(static_cast<__m128i*>(p), v); }

/// The lanes, each below 2^16, as 16-bit numbers.
BITMILL_INLINE __m128i narrow(U v) {
  return _mm_packus_epi32(_mm256_castsi256_si128(__m256i(v)), _mm256_extracti128_si256(__m256i(v), 1));
}

BITMILL_INLINE F fma(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }

BITMILL_INLINE F load_f16(const void* p) { return _mm256_cvtph_ps(load_128(p)); }
BITMILL_INLINE I load_i8(const void* p) { return I(_mm256_cvtepi8_epi32(_mm_loadu_si64(p))); }
BITMILL_INLINE U load_u16(const void* p) { return U(_mm256_cvtepu16_epi32(load_128(p))); }

BITMILL_INLINE void store_f16(void* p, F v) { store_128(p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
BITMILL_INLINE void store_8(void* p, U v) { _mm_storeu_si64(p, _mm_packus_epi16(narrow(v & 0xFFU), __m128i{})); }
BITMILL_INLINE void store_16(void* p, U v) { store_128(p, narrow(v & 0xFFFFU)); }

/// Inserting words straight from memory takes a Zen 3 less time than its gather instruction, or broadcasts and blends.
BITMILL_INLINE void gather(const uint32_t* words, const U& pairs, U* out) {
  uint32_t lanes[kLanes];
  BITMILL_UNROLL for (int i = 0; i < kLanes; ++i) { lanes[i] = quad_at(reinterpret_cast<const int8_t*>(&pairs), i); }
  BITMILL_UNROLL for (int half = 0; half < 2; ++half) {
    __m128i quarters[2];
    BITMILL_UNROLL for (int q = 0; q < 2; ++q) {
      const auto word = [&](int i) { return static_cast<int>(words[lanes[4 * q + i] >> 16 * half & 0xFFFFU]); };
      __m128i four = _mm_insert_epi32(_mm_cvtsi32_si128(word(0)), word(1), 1);
      quarters[q] = _mm_insert_epi32(_mm_insert_epi32(four, word(2), 2), word(3), 3);
    }
    out[half] = U(_mm256_set_m128i(quarters[1], quarters[0]));
  }
}

BITMILL_INLINE U lookup(const uint8_t* table, U bytes) {
  return U(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_128(table)), __m256i(bytes)));
}

}  // namespace bitmill::cpu::BITMILL_LEVEL
