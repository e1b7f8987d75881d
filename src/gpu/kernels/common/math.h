// Functions and reductions that many kernels share.
#pragma once

#include <limits>
#include <numbers>

#include "bitmill/activation.h"
#include "gpu/lang/builder.h"
#include "gpu/lang/warp.h"

namespace bitmill::gpu {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLog2E = std::numbers::log2e_v<float>;

inline F32 exp(F32 x) { return exp2(x * kLog2E); }
F32 tanh(F32 x);
F32 activate(Activation activation, F32 x);

struct SinCos {
  F32 sin;
  F32 cos;
};
/// Good to about 1e-6 for angles of millions of radians.
SinCos sin_cos(F32 angle);

F32 sum(const Vals<float>& values);
F32 sum_of_squares(const Vals<float>& values);
F32 maximum(const Vals<float>& values);
F32 max_magnitude(const Vals<float>& values);

// Over the whole block, in a fixed order; every thread gets the result. Each call has shared memory of its own, so
// a loop that makes one needs another barrier before its next turn.
F32 block_sum(KernelBuilder& k, F32 value);
F32 block_max(KernelBuilder& k, F32 value);

/// For `parties` blocks that each leave a partial result in global memory: true in the last one to get here, which
/// may then read them all with `Cache::coherent`. Called by the first `threads` threads. Leaves the counter zero.
Bool is_last_to_arrive(KernelBuilder& k, Ptr<uint32_t> counter, U32 parties, int threads);

/// Tells the host that an id was out of range.
inline void report_fault(KernelBuilder& k) { k.global<uint32_t>("fault").store(1); }

}  // namespace bitmill::gpu
