#include "gpu/kernels/common/radix_select.h"

#include "gpu/lang/warp.h"

namespace bitmill::gpu {
namespace {

constexpr int kBins = 256;
constexpr int kBinsPerLane = kBins / kWarpSize;

U32 sum_of_higher_lanes(KernelBuilder& k, U32 value) {
  U32 higher = 0;
  for (int step = 1; step < kWarpSize; step *= 2) {
    const U32 other = shuffle_xor(value, step);
    higher = higher + select((k.lane() & step) == 0, other, 0);
    value = value + other;
  }
  return higher;
}

}  // namespace

U32 radix_select(KernelBuilder& k, U32 rank, int bytes, const std::function<void(const KeyCounter&)>& for_each_key) {
  const Ptr<uint32_t> histograms = k.shared<uint32_t>(bytes * kBins);
  k.loop(k.thread_index() * 4, bytes * kBins, k.threads() * 4,
         [&](U32 i) { (histograms + i).store(Vals<uint32_t>(4)); });
  k.sync_block();
  const Var<uint32_t> prefix = k.variable<uint32_t>();
  const Var<uint32_t> remaining = k.variable(rank);
  k.loop(bytes, [&](U32 byte) {
    const Ptr<uint32_t> bins = histograms + byte * kBins;
    const U32 shift = 24 - byte * 8;
    const U32 first_key = *prefix;
    for_each_key([&](U32 key, Bool counts) {
      const U32 bin = (key ^ first_key) >> shift;
      k.when(counts & (bin < kBins), [&] { (bins + bin).atomic_add(1); });
    });
    k.sync_block();

    // Every warp finds the highest bin that, with those above it, has enough keys.
    const Vals<uint32_t> counts = (bins + k.lane() * kBinsPerLane).load(kBinsPerLane);
    U32 total = 0;
    for (const U32& count : counts) total = total + count;
    const U32 wanted = *remaining;
    U32 reached = sum_of_higher_lanes(k, total);
    U32 short_bins = 0;
    U32 above = 0;
    for (int i = kBinsPerLane - 1; i >= 0; --i) {
      reached = reached + counts[i];
      short_bins = short_bins + select(reached < wanted, U32(1), 0);
      above = select(reached < wanted, reached, above);
    }
    prefix.set(first_key | (kBins - 1 - warp_sum(short_bins)) << shift);
    remaining.set(wanted - warp_max(above));
  });
  return *prefix;
}

}  // namespace bitmill::gpu
