// Apple's simdgroup matrices: 8x8 f32 that a warp holds in an unknown order, and moves only through shared memory.
// Every lane must take part, with the same address.
#pragma once

#include "gpu/lang/pointer.h"

namespace bitmill::gpu {

constexpr int kMatrixSide = 8;

struct SimdElements {};
template <>
inline constexpr ir::Type kTypeOf<SimdElements> = ir::Type::matrix;
using SimdMatrix = Val<SimdElements>;

/// The rows lie `pitch` floats apart. `at` and the pitch are multiples of two floats.
inline SimdMatrix simd_load(Ptr<float> at, int pitch, bool transposed = false, Where where = Where::current()) {
  const Address& from = at.address();
  const ir::Inst inst{.op = ir::Op::simd_load,
                      .src = {from.base},
                      .imm = from.offset,
                      .imm2 = pitch,
                      .mode = uint8_t{transposed},
                      .where = where};
  return {from.recorder, from.recorder->produce(inst, ir::Type::matrix, 1)[0]};
}

inline void simd_store(Ptr<float> at, int pitch, SimdMatrix matrix, Where where = Where::current()) {
  const Address& to = at.address();
  to.recorder->append(
      {.op = ir::Op::simd_store, .src = {to.base, matrix.raw()}, .imm = to.offset, .imm2 = pitch, .where = where});
}

/// a b + c
inline SimdMatrix simd_multiply(SimdMatrix a, SimdMatrix b, SimdMatrix c = {}, Where where = Where::current()) {
  const ir::Inst inst{.op = ir::Op::simd_multiply, .src = {a.raw(), b.raw(), c.raw()}, .where = where};
  return {a.recorder(), a.recorder()->produce(inst, ir::Type::matrix, 1)[0]};
}

}  // namespace bitmill::gpu
