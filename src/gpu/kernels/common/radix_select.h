// The k-th largest of many keys, found by a block one byte at a time.
#pragma once

#include <functional>

#include "gpu/lang/builder.h"

namespace bitmill::gpu {

/// Counts a key, where the condition holds.
using KeyCounter = std::function<void(U32, Bool)>;

/// The leading `bytes` bytes of the `rank`-th largest key, from 1, followed by zeros. `for_each_key` runs once for each
/// byte and must count the same keys each time, at least `rank` of them over the block. Not for use in a loop.
U32 radix_select(KernelBuilder& k, U32 rank, int bytes, const std::function<void(const KeyCounter&)>& for_each_key);

}  // namespace bitmill::gpu
