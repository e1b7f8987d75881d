// Models that were trained in 16 bits are often published in 32, as the smaller Whispers are. Kept in 16 they give the
// same results, in half the memory, which one token's matmul reads in half the time.
#pragma once

#include <memory>
#include <optional>

#include "backends/cpu/kernels.h"

namespace bitmill::cpu {

struct NarrowedWeights {
  WeightSource source;
  std::unique_ptr<std::byte[]> storage;
};

/// A copy in F16 or BF16 if the source is all F32 and no weight changes by a bit. The source's parts are then consumed.
std::optional<NarrowedWeights> narrowed(const Kernels& kernels, const WeightSource& source);

}  // namespace bitmill::cpu
