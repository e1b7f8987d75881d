// Rings of shared-memory stages that asynchronous copies fill: bulk copies on Hopper, cp.async elsewhere.
#pragma once

#include "gpu/lang/async.h"

namespace bitmill::gpu {

/// Where one party is in a ring.
class RingCursor {
 public:
  RingCursor(KernelBuilder& k, int stages)
      : stages_(stages), stage_(k.variable<uint32_t>()), parity_(k.variable<uint32_t>()) {}

  [[nodiscard]] U32 stage() const { return *stage_; }
  /// Of the number of times that it has been round.
  [[nodiscard]] U32 parity() const { return *parity_; }

  void advance() const {
    const U32 next = stage() + 1;
    const Bool wraps = next == stages_;
    stage_.set(select(wraps, U32(0), next));
    parity_.set(parity() ^ select(wraps, U32(1), U32(0)));
  }

 private:
  int stages_;
  Var<uint32_t> stage_;
  Var<uint32_t> parity_;
};

/// The count to give a barrier that `fetch` completes.
inline int fetch_arrivals(const Target& target) { return target.is_hopper() ? 1 : kWarpSize; }

/// Between initialising barriers and the synchronisation after which they are used.
inline void publish_barriers(KernelBuilder& k) {
  if (k.target().is_hopper()) fence_async_proxy(k);
}

/// A whole warp copies `count` runs of `bytes`, `stride` apart, to consecutive places, which completes `landed`.
/// A warp that refills its own stage must first have used all that it loaded from there: a bulk copy can overtake a
/// load.
void fetch(KernelBuilder& k, Mbarrier landed, Bytes to, Bytes from, int bytes, U32 count = 1, int64_t stride = 0);

}  // namespace bitmill::gpu
