// Sliced attention with wgmma, for a latent cache. Two warpgroups share 64 rows. Each has half of every line of the
// keys, and one half of the latent as values, so each byte of a tile is read once for the scores and once for the sums.
// The tensor cores sum the values of one tile while the warps exchange and weigh the scores of the next.
#include "gpu/kernels/attention/sliced.h"

namespace bitmill::gpu {
namespace {

constexpr int kKeys = SlicedProblem::kKeys;
constexpr int kStepBytes = 2 * kFragmentDepth;

void start_partial_scores(KernelBuilder& k, const SlicedBlock& block, U32 stage, const std::vector<FragmentA>& queries,
                          const VarFragmentC& scores) {
  const RowTile tile = block.tile(stage, KvPage::keys);
  const SwizzledTile keys(tile.start() + block.slice() * (2 * kStepBytes), false, 16, tile.group_bytes());
  fence_wgmma(k);
  for (int step = 0; step < std::ssize(queries); ++step) {
    wgmma(scores, queries[step], keys + (step / 2 * RowTile::kBlockBytes + step % 2 * kStepBytes), step > 0);
  }
  commit_wgmma(k);
}

void start_latent_sums(KernelBuilder& k, const SlicedBlock& block, U32 stage, const Vals<uint32_t>& weights,
                       const VarFragmentC& sums) {
  const RowTile tile = block.tile(stage, KvPage::values);
  const int half_bytes = sums.columns() / SlicedProblem::kLineColumns * RowTile::kBlockBytes;
  const SwizzledTile values(tile.start() + block.slice() * half_bytes, true, RowTile::kBlockBytes, tile.group_bytes());
  fence_wgmma(k);
  for (int n = 0; n < kKeys; n += kFragmentDepth) {
    wgmma(sums, FragmentA(slice(weights, n / 4, 4)), values + n / RowTile::kGroupRows * tile.group_bytes());
  }
  commit_wgmma(k);
}

}  // namespace

Kernel sliced_attention_sm90(const SlicedProblem& p, const Target& target) {
  KernelBuilder k("sliced_attention_wgmma", target, {.threads = p.threads()});
  k.release_next_kernel();
  const SlicedBlock block(k, p);
  const int ahead = p.stages - 2;  // one stage is being scored, and the one before it summed
  const auto attend = [&](const SlicedBlock::Rows& rows) {
    const VarFragmentC scores(k, kKeys);
    const Vars<uint32_t> weights = k.variables<uint32_t>(kKeys / 4);
    const auto stage_of = [&](U32 key) { return (key - block.begin()) / kKeys % p.stages; };
    const auto step = [&](U32 key, bool is_first) {
      start_partial_scores(k, block, stage_of(key), rows.queries, scores);
      if (!is_first) start_latent_sums(k, block, stage_of(key - kKeys), read(weights), rows.flash.sums());
      await_wgmma(k, is_first ? 0 : 1);

      // One barrier serves three ends: the scores are shared, the next tile has landed, and the oldest stage is free.
      const U32 buffer = key / kKeys % 2;
      block.share(*scores, buffer);
      await_copies(k, ahead - 2);
      fence_async_proxy(k);
      k.sync_block();
      block.fetch(key + ahead * kKeys, stage_of(key + ahead * kKeys));

      block.add_shared(scores, buffer);
      const FlashRows::PerRow factors = rows.flash.weigh(scores, rows.units, block.exponents(stage_of(key)), key);
      if (!is_first) {
        await_wgmma(k, 0);
        rows.flash.rescale(factors);
      }
      int first = 0;
      for (const FragmentA& part : to_a(*scores)) assign(slice(weights, 4 * first++, 4), part.registers());
    };
    step(block.begin(), true);
    k.loop(block.begin() + kKeys, block.end(), kKeys, [&](U32 key) { step(key, false); });
    start_latent_sums(k, block, stage_of(block.end() - 1), read(weights), rows.flash.sums());
    await_wgmma(k, 0);
  };
  block.run(ahead, attend, [&](int column) { return block.slice() * (p.flash.page.latent / 2) + column; });
  return k.finish();
}

}  // namespace bitmill::gpu
