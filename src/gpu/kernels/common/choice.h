// The best of many tokens: the one with the largest key, and among those the lowest id.
#pragma once

#include "gpu/kernels/common/order_key.h"

namespace bitmill::gpu {

constexpr uint32_t kNoToken = UINT32_MAX;

struct Choice {
  U32 key;
  U32 token;
};

inline Choice best_in_warp(const Choice& mine) {
  const U32 key = warp_max(mine.key);
  return {key, warp_min(select(mine.key == key, mine.token, kNoToken))};
}

/// Like `block_max`, each call has shared memory of its own, and one barrier.
inline Choice best_in_block(KernelBuilder& k, const Choice& mine) {
  const Ptr<uint32_t> slots = k.shared<uint32_t>(2 * k.warps());
  const Choice best = best_in_warp(mine);
  k.when(k.lane() == 0, [&] { (slots + k.warp() * 2).store({best.key, best.token}); });
  k.sync_block();
  const Vals<uint32_t> other = (slots + k.lane() % k.warps() * 2).load(2);
  return best_in_warp({other[0], other[1]});
}

}  // namespace bitmill::gpu
