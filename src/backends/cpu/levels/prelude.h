// What a level's file includes before it switches its instruction set on.
//
// The set is switched on by a pragma, not a compiler flag, and only after everything shared with other files has been
// included. Otherwise the linker could pick, say, an AVX-512 copy of std::min for the whole program. So the headers
// under kernels/ include nothing but each other, and all that they define is in the namespace BITMILL_LEVEL.
//
// A level defines that name, `kLanes`, the types F, I and U (vectors of float, int32_t and uint32_t), and:
//
//   fma(a, b, c)                   a * b + c, rounded once if `kFusedFma`
//   load_f16, load_i8, load_u16    one narrow element for each lane, widened
//   store_f16, store_8, store_16   the reverse; integers keep their low bits
//   lookup(table, bytes)           each byte, which is below 16, replaced by its entry
//   gather(words, pairs, out)      the words at the indices in each lane's low half, and in its high half
//   look_up_halves<Count>(entries, pairs)
//                                  only if `kLooksUpHalves`: each 16-bit index replaced by its entry, with no gather
//   kSignedFullBytes               see VectorShape
//   Dot<Bits>                      sums of products of weight bytes that have `Bits` bits with activation bytes:
//                                  `end(total, partial)` adds up to `kRun` steps of
//                                  `partial = add(partial, w, codes, quad)` that started from `begin(total)`
//   kPanelTokens                   the tokens that one pass over a panel keeps in registers
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "backends/cpu/kernels.h"
#include "base/error.h"
#include "base/half.h"
#include "base/sizes.h"

#define BITMILL_PRAGMA(text) _Pragma(#text)
#ifdef BITMILL_SANITIZED  // With a check at each access, the unrolled loops would take minutes to compile.
#define BITMILL_UNROLL
#define BITMILL_INLINE inline
#else
#define BITMILL_UNROLL BITMILL_PRAGMA(GCC unroll 16)
#define BITMILL_INLINE [[gnu::always_inline]] inline
#endif

namespace bitmill::cpu {

/// Four activations, as one lane holds them.
BITMILL_INLINE int32_t quad_at(const int8_t* codes, int quad) {
  int32_t word = 0;
  std::memcpy(&word, codes + 4 * quad, sizeof word);
  return word;
}

}  // namespace bitmill::cpu

#if defined(__clang__)
#define BITMILL_BEGIN_TARGET(features) \
  BITMILL_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define BITMILL_END_TARGET BITMILL_PRAGMA(clang attribute pop)
#else
#define BITMILL_BEGIN_TARGET(features) BITMILL_PRAGMA(GCC push_options) BITMILL_PRAGMA(GCC target(features))
#define BITMILL_END_TARGET BITMILL_PRAGMA(GCC pop_options)
#endif
