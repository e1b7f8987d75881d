#include "gpu/kernels/common/ring.h"

namespace bitmill::gpu {

void fetch(KernelBuilder& k, Mbarrier landed, Bytes to, Bytes from, int bytes, U32 count, int64_t stride) {
  const U32 lane = k.lane();
  if (!k.target().is_hopper()) {
    constexpr int kWarpBytes = 16 * kWarpSize;
    k.loop(count, [&](U32 run) {
      const Bytes target = to + run * bytes + lane * 16;
      const Bytes source = from + mul_wide(run, stride) + lane * 16;
      for (int at = 0; at < bytes; at += kWarpBytes) {
        k.when(at + kWarpBytes <= bytes ? Bool(true) : lane * 16 < bytes - at,
               [&] { copy_async(target + at, source + at); });
      }
    });
    return landed.arrive_after_copies();
  }
  k.when(lane == 0, [&] {
    landed.expect(count * bytes);
    const auto copy = [&](U32 run) { landed.bulk_copy(to + run * bytes, from + mul_wide(run, stride), bytes); };
    if (!count.raw().is_constant()) return k.loop(count, copy);
    for (uint64_t run = 0; run < count.raw().bits; ++run) copy(run);  // a loop's turn costs more than its copy
  });
}

}  // namespace bitmill::gpu
