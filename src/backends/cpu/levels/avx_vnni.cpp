// AVX2 with AVX-VNNI: Intel's laptops and desktops from Alder Lake on. Only the int8 product differs from AVX2.
#if defined(__x86_64__)
#include <immintrin.h>

#include "backends/cpu/levels/prelude.h"

namespace bitmill::cpu::avx2 {
Kernels kernels();
}

#define BITMILL_LEVEL avx_vnni
BITMILL_BEGIN_TARGET("avxvnni,avx2,fma,f16c")

#include "backends/cpu/levels/avx2_vectors.h"

namespace bitmill::cpu::avx_vnni {

constexpr int kPanelTokens = 6;

template <int Bits>
struct Dot {
  static constexpr int kRun = kUnitQuads;
  BITMILL_INLINE static I begin(I total) { return total; }
  BITMILL_INLINE static I add(I partial, U w, const int8_t* codes, int q) {
    const I x = I{} + quad_at(codes, q);
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(partial) : "x"(w), "x"(x));
    return partial;
  }
  BITMILL_INLINE static I end(I /*total*/, I partial) { return partial; }
};

}  // namespace bitmill::cpu::avx_vnni

#include "backends/cpu/kernels/int8_panel.h"
#include "backends/cpu/kernels/int8_stream.h"

namespace bitmill::cpu::avx_vnni {

Kernels kernels() {
  Kernels table = avx2::kernels();
  table.shape.signed_full_bytes = false;
  table.stream_int8 = stream_int8;
  table.multiply_int8 = multiply_int8;
  return table;
}

}  // namespace bitmill::cpu::avx_vnni

BITMILL_END_TARGET
#endif
