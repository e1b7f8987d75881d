// The fallback, for any little-endian processor: the compiler's own vectors, and loops.
#include "backends/cpu/levels/prelude.h"

#define BITMILL_LEVEL plain

namespace bitmill::cpu::plain {

constexpr int kLanes = 4;
constexpr int kPanelTokens = 2;
constexpr bool kSignedFullBytes = true;
constexpr bool kFusedFma = false;
constexpr bool kLooksUpHalves = false;

using F = float __attribute__((vector_size(16)));
using I = int32_t __attribute__((vector_size(16)));
using U = uint32_t __attribute__((vector_size(16)));
using Shorts = int16_t __attribute__((vector_size(16)));
using Bytes = uint8_t __attribute__((vector_size(16)));

template <class Element, class Vector>
Vector widen(const void* p) {
  Element in[kLanes];
  std::memcpy(in, p, sizeof in);
  return Vector{in[0], in[1], in[2], in[3]};
}

template <class Element>
void narrow(void* p, U v) {
  const Element out[kLanes] = {Element(v[0]), Element(v[1]), Element(v[2]), Element(v[3])};
  std::memcpy(p, out, sizeof out);
}

BITMILL_INLINE F fma(F a, F b, F c) { return a * b + c; }

inline I load_i8(const void* p) { return widen<int8_t, I>(p); }
inline U load_u16(const void* p) { return widen<uint16_t, U>(p); }
inline F load_f16(const void* p) {
  const U bits = load_u16(p);
  const U rest = bits & 0x7FFFU;
  const U normal = (rest << 13) + (112U << 23);
  const U subnormal = U(__builtin_convertvector(I(rest), F) * 0x1p-24F);
  return F((bits ^ rest) << 16 | (rest < 0x0400U ? subnormal : rest < 0x7C00U ? normal : normal | 0x7F800000U));
}

inline void store_8(void* p, U v) { narrow<uint8_t>(p, v); }
inline void store_16(void* p, U v) { narrow<uint16_t>(p, v); }
inline void store_f16(void* p, F v) {
  U bits{};
  for (int lane = 0; lane < kLanes; ++lane) bits[lane] = float_to_f16(v[lane]);
  store_16(p, bits);
}

inline void gather(const uint32_t* words, U pairs, U* out) {
  for (const U indices : {pairs & 0xFFFFU, pairs >> 16}) {
    *out++ = U{words[indices[0]], words[indices[1]], words[indices[2]], words[indices[3]]};
  }
}

inline U lookup(const uint8_t* table, U bytes) {
  auto entries = Bytes(bytes);
  for (size_t i = 0; i < sizeof entries; ++i) entries[i] = table[entries[i]];
  return U(entries);
}

/// Activations are never -128, so the products of a lane's two low or two high bytes add up within 16 bits.
template <int Bits>
struct Dot {
  static constexpr int kRun = kUnitQuads;
  BITMILL_INLINE static I begin(I total) { return total; }
  BITMILL_INLINE static I add(I partial, U w, const int8_t* codes, int q) {
    const I x = I{} + quad_at(codes, q);
    const auto pairs = I((Shorts(w) >> 8) * (Shorts(x) >> 8) + (Shorts(w << 8) >> 8) * (Shorts(U(x) << 8) >> 8));
    return partial + (pairs >> 16) + (I(U(pairs) << 16) >> 16);
  }
  BITMILL_INLINE static I end(I /*total*/, I partial) { return partial; }
};

}  // namespace bitmill::cpu::plain

#include "backends/cpu/kernels/bf16_panel.h"
#include "backends/cpu/kernels/emulated_matrix_unit.h"
#include "backends/cpu/kernels/table.h"

bitmill::cpu::Kernels bitmill::cpu::plain::kernels() { return all_kernels(); }
bitmill::cpu::Kernels bitmill::cpu::plain::kernels_with_matrix_unit() {
  return all_kernels(multiply_bf16<EmulatedMatrixUnit>);
}
