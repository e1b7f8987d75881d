// AVX-512 with VNNI: Intel from Cascade Lake and Ice Lake on, AMD from Zen 4 on. Xeons from Sapphire Rapids on add AMX.
#if defined(__x86_64__)
#if !defined(__clang__)
// The intrinsics of g++ 12 trip these with their own undefined vectors.
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#include "backends/cpu/levels/prelude.h"

#define BITMILL_LEVEL avx512
BITMILL_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx2,fma,f16c")

namespace bitmill::cpu::avx512 {

constexpr int kLanes = 16;
constexpr int kPanelTokens = 6;
constexpr bool kSignedFullBytes = false;
constexpr bool kFusedFma = true;
constexpr bool kLooksUpHalves = true;

using F = float __attribute__((vector_size(64)));
using I = int32_t __attribute__((vector_size(64)));
using U = uint32_t __attribute__((vector_size(64)));

BITMILL_INLINE F fma(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }

BITMILL_INLINE F load_f16(const void* p) { return _mm512_cvtph_ps(_mm256_loadu_epi16(p)); }
BITMILL_INLINE I load_i8(const void* p) { return I(_mm512_cvtepi8_epi32(_mm_loadu_epi8(p))); }
BITMILL_INLINE U load_u16(const void* p) { return U(_mm512_cvtepu16_epi32(_mm256_loadu_epi16(p))); }

BITMILL_INLINE void store_f16(void* p, F v) { _mm256_storeu_epi16(p, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
BITMILL_INLINE void store_8(void* p, U v) { _mm_storeu_epi8(p, _mm512_cvtepi32_epi8(__m512i(v))); }
BITMILL_INLINE void store_16(void* p, U v) { _mm256_storeu_epi16(p, _mm512_cvtepi32_epi16(__m512i(v))); }

BITMILL_INLINE void gather(const uint32_t* words, U pairs, U* out) {
  out[0] = U(_mm512_i32gather_epi32(__m512i(pairs & 0xFFFFU), words, 4));
  out[1] = U(_mm512_i32gather_epi32(__m512i(pairs >> 16), words, 4));
}

/// A permute takes 64 entries, and each further bit of the index chooses between two results.
template <int Count>
BITMILL_INLINE U look_up_halves(const uint16_t* entries, U pairs) {
  if constexpr (Count == 64) {
    return U(_mm512_permutex2var_epi16(_mm512_loadu_epi16(entries), __m512i(pairs), _mm512_loadu_epi16(entries + 32)));
  } else {
    return U(_mm512_mask_blend_epi16(_mm512_test_epi16_mask(__m512i(pairs), _mm512_set1_epi16(Count / 2)),
                                     __m512i(look_up_halves<Count / 2>(entries, pairs)),
                                     __m512i(look_up_halves<Count / 2>(entries + Count / 2, pairs))));
  }
}

BITMILL_INLINE U lookup(const uint8_t* table, U bytes) {
  return U(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_epi8(table)), __m512i(bytes)));
}

template <int Bits>
struct Dot {
  static constexpr int kRun = kUnitQuads;
  BITMILL_INLINE static I begin(I total) { return total; }
  // With the intrinsic, g++ 12 copies the accumulator before and after every product.
  BITMILL_INLINE static I add(I partial, U w, const int8_t* codes, int q) {
    const I x = I{} + quad_at(codes, q);
    asm("vpdpbusd %2, %1, %0" : "+v"(partial) : "v"(w), "v"(x));
    return partial;
  }
  BITMILL_INLINE static I end(I /*total*/, I partial) { return partial; }
};

}  // namespace bitmill::cpu::avx512

#include "backends/cpu/kernels/bf16_panel.h"
#include "backends/cpu/kernels/table.h"
#include "backends/cpu/levels/amx_unit.h"

bitmill::cpu::Kernels bitmill::cpu::avx512::kernels() { return all_kernels(); }
bitmill::cpu::Kernels bitmill::cpu::avx512::kernels_with_matrix_unit() { return all_kernels(multiply_bf16<AmxUnit>); }

BITMILL_END_TARGET
#endif
