// The footprint of the kernels in a decode step.
//
// With dependent launch, a kernel's blocks are placed as soon as there is room, so two blocks of one matmul can land on
// one SM and take twice as long. That cannot happen if every kernel of the chain has one block for each SM and takes
// half of its shared memory: a block can then start only where a block of the kernel two before it has ended.
//
// The exception is a kernel so short that it ends before the next is placed, as those that pack a batch's
// activations do. The matmul after one therefore takes a little over half, and all others a little under. The same
// goes for the matmul after one sequence's attention, whose idle blocks end at once so that it fetches its weights
// sooner, and for one after any kernel that has more blocks than there are SMs, or fewer.
#pragma once

#include "gpu/lang/builder.h"

namespace bitmill::gpu {

constexpr int kChainBlocksPerSm = 2;
constexpr int kChainMargin = 512;

/// The shared memory that a block of such a kernel may use. Without dependent launch it has the SM to itself.
constexpr int chain_shared_bytes(const Target& target) {
  constexpr int kReservedPerBlock = 1024;
  return target.is_hopper() ? (target.shared_bytes_per_block - kReservedPerBlock) / 2 - kChainMargin
                            : target.shared_bytes_per_block;
}

/// Called just before `finish`, by a kernel with one block for each SM, or two of its own. Two `exclusive` blocks never
/// share an SM.
inline void claim_half_of_sm(KernelBuilder& k, bool exclusive = false) {
  const int spare = chain_shared_bytes(k.target()) + (exclusive ? 2 * kChainMargin : 0) - k.shared_bytes();
  if (k.target().is_hopper() && spare > 0) k.shared<uint8_t>(spare, 1);
}

}  // namespace bitmill::gpu
