// The footprint of the kernels in a decode step.
//
// With dependent launch, a kernel's blocks are placed as soon as there is room, so two blocks of one matmul can land on
// one SM and take twice as long. That cannot happen if every kernel of the chain has one block for each SM and takes
// half of its shared memory: a block can then start only where a block of the kernel two before it has ended.
#pragma once

#include "gpu/lang/builder.h"

namespace bitmill::gpu {

constexpr int kChainBlocksPerSm = 2;

/// The shared memory that a block of such a kernel may use. Without dependent launch it has the SM to itself.
constexpr int chain_shared_bytes(const Target& target) {
  constexpr int kReservedPerBlock = 1024;
  return target.is_hopper() ? (target.shared_bytes_per_block - kReservedPerBlock) / 2 : target.shared_bytes_per_block;
}

/// Called just before `finish`, by a kernel whose grid is `sm_count`.
inline void claim_half_of_sm(KernelBuilder& k) {
  const int spare = chain_shared_bytes(k.target()) - k.shared_bytes();
  if (k.target().is_hopper() && spare > 0) k.shared<uint8_t>(spare, 1);
}

}  // namespace bitmill::gpu
