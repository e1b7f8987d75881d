// 64-bit Arm with the dot-product extension: Apple's M series, Graviton 2, Raspberry Pi 5 and later.
#if defined(__aarch64__)
#include <arm_neon.h>

#include "backends/cpu/levels/prelude.h"

#define BITMILL_LEVEL neon
#if defined(__clang__)
BITMILL_BEGIN_TARGET("dotprod")
#else
BITMILL_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif

namespace bitmill::cpu::neon {

constexpr int kLanes = 4;
constexpr int kPanelTokens = 4;
constexpr bool kSignedFullBytes = true;
constexpr bool kFusedFma = true;
constexpr bool kLooksUpHalves = false;

using F = float __attribute__((vector_size(16)));
using I = int32_t __attribute__((vector_size(16)));
using U = uint32_t __attribute__((vector_size(16)));

BITMILL_INLINE uint8x8_t load_64(const void* p) { return vld1_u8(static_cast<const uint8_t*>(p)); }
BITMILL_INLINE void store_64(void* p, uint8x8_t v) { vst1_u8(static_cast<uint8_t*>(p), v); }

BITMILL_INLINE F fma(F a, F b, F c) { return vfmaq_f32(c, a, b); }

BITMILL_INLINE F load_f16(const void* p) { return vcvt_f32_f16(vreinterpret_f16_u8(load_64(p))); }
BITMILL_INLINE I load_i8(const void* p) {
  uint32_t word = 0;
  std::memcpy(&word, p, sizeof word);
  return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(word)))));
}
BITMILL_INLINE U load_u16(const void* p) { return vmovl_u16(vreinterpret_u16_u8(load_64(p))); }

BITMILL_INLINE void store_f16(void* p, F v) { store_64(p, vreinterpret_u8_f16(vcvt_f16_f32(v))); }
BITMILL_INLINE void store_8(void* p, U v) {
  const uint32_t word = vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(vmovn_u32(v), vdup_n_u16(0)))), 0);
  std::memcpy(p, &word, sizeof word);
}
BITMILL_INLINE void store_16(void* p, U v) { store_64(p, vreinterpret_u8_u16(vmovn_u32(v))); }

BITMILL_INLINE void gather(const uint32_t* words, U pairs, U* out) {
  for (const U indices : {pairs & 0xFFFFU, pairs >> 16}) {
    *out++ = U{words[indices[0]], words[indices[1]], words[indices[2]], words[indices[3]]};
  }
}

BITMILL_INLINE U lookup(const uint8_t* table, U bytes) {
  return vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table), vreinterpretq_u8_u32(bytes)));
}

template <int Bits>
struct Dot {
  static constexpr int kRun = kUnitQuads;
  BITMILL_INLINE static I begin(I total) { return total; }
  BITMILL_INLINE static I add(I partial, U w, const int8_t* codes, int q) {
    const int8x16_t bytes = vreinterpretq_s8_u32(w), four_quads = vld1q_s8(codes + q / 4 * 16);
    switch (q % 4) {
      case 0: return vdotq_laneq_s32(partial, bytes, four_quads, 0);
      case 1: return vdotq_laneq_s32(partial, bytes, four_quads, 1);
      case 2: return vdotq_laneq_s32(partial, bytes, four_quads, 2);
      default: return vdotq_laneq_s32(partial, bytes, four_quads, 3);
    }
  }
  BITMILL_INLINE static I end(I /*total*/, I partial) { return partial; }
};

}  // namespace bitmill::cpu::neon

#include "backends/cpu/kernels/table.h"

bitmill::cpu::Kernels bitmill::cpu::neon::kernels() { return all_kernels(); }

BITMILL_END_TARGET
#endif
