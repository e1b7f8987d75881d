// The encoder on eight lanes.
#if defined(__x86_64__)
#include <immintrin.h>

#include "quant/lanes/prelude.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2")
#endif

namespace bitmill::avx2_lanes {

constexpr int kLanes = 8;
using F = float __attribute__((vector_size(32)));
using I = int32_t __attribute__((vector_size(32)));
using U = uint32_t __attribute__((vector_size(32)));

inline F min(F a, F b) { return _mm256_min_ps(a, b); }
inline F max(F a, F b) { return _mm256_max_ps(a, b); }
inline F round(F x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }

#include "quant/lanes/blocks.h"

}  // namespace bitmill::avx2_lanes

#if defined(__clang__)
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

namespace bitmill {
bool encode_blocks_avx2(const BlockPlan& plan, const BlockRun& run) { return avx2_lanes::encode_blocks(plan, run); }
}  // namespace bitmill
#endif
