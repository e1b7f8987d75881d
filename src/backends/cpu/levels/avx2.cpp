// AVX2 with FMA and F16C: Intel from Haswell on, and every AMD Zen.
#if defined(__x86_64__)
#include <immintrin.h>

#include "backends/cpu/levels/prelude.h"

#define BITMILL_LEVEL avx2
BITMILL_BEGIN_TARGET("avx2,fma,f16c")

#include "backends/cpu/levels/avx2_vectors.h"

namespace bitmill::cpu::avx2 {

constexpr int kPanelTokens = 4;
constexpr bool kSignedFullBytes = true;

/// Products are summed in pairs into 16 bits, which saturate. Activations are at most 127 in size, so 2^(7 - Bits) such
/// pairs fit. A pair of full bytes fits only if the weights are signed, and their signs move to the activations.
template <int Bits>
struct Dot {
  static constexpr int kRun = Bits == 8 ? 1 : std::min(kUnitQuads, 128 >> Bits);
  BITMILL_INLINE static I begin(I /*total*/) { return I{}; }
  BITMILL_INLINE static I add(I partial, U w, const int8_t* codes, int q) {
    const I x = I{} + quad_at(codes, q);
    if constexpr (Bits == 8) {
      return I(_mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(w)), _mm256_sign_epi8(__m256i(x), __m256i(w))));
    }
    auto sum = I(_mm256_add_epi16(__m256i(partial), _mm256_maddubs_epi16(__m256i(w), __m256i(x))));
    asm("" : "+x"(sum));  // Keeps g++ from regrouping a run's sums, which spills every product.
    return sum;
  }
  BITMILL_INLINE static I end(I total, I partial) {
    total += I(_mm256_madd_epi16(__m256i(partial), _mm256_set1_epi16(1)));
    asm("" : "+x"(total));
    return total;
  }
};

}  // namespace bitmill::cpu::avx2

#include "backends/cpu/kernels/table.h"

bitmill::cpu::Kernels bitmill::cpu::avx2::kernels() { return all_kernels(); }

BITMILL_END_TARGET
#endif
