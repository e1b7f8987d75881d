// Sliced attention with mma. Each of four slices has 16 columns of every line, of the keys and of the values.
#include "gpu/kernels/attention/sliced.h"

namespace bitmill::gpu {
namespace {

constexpr int kKeys = SlicedProblem::kKeys;

/// The slice's 16 columns of one line, for 16 keys from `first` on.
TileAddress slice_of(const SlicedBlock& block, const RowTile& tile, int first, int line) {
  return [&block, rows = tile.from(first), line](U32 row, U32 column) {
    return rows.at(row, line * RowTile::kLineBytes, (block.slice() * kFragmentDepth + column) * 2);
  };
}

}  // namespace

Kernel sliced_attention_sm80(const SlicedProblem& p, const Target& target) {
  KernelBuilder k("sliced_attention", target, {.threads = p.threads()});
  k.release_next_kernel();
  const SlicedBlock block(k, p);
  const auto attend = [&](const SlicedBlock::Rows& rows) {
    k.loop(block.begin(), block.end(), kKeys, [&](U32 key) {
      // This slice's share of the scores, while the next tile arrives.
      const U32 stage = (key - block.begin()) / kKeys % 2;
      block.fetch(key + kKeys, 1 - stage);
      FragmentC<> partial = FragmentC<>::zeros(kKeys);
      for (int line = 0; line < p.key_lines(); ++line) {
        for (int n = 0; n < kKeys; n += 16) {
          const FragmentB b = load_b(k.lane(), Major::k, slice_of(block, block.tile(stage, KvPage::keys), n, line));
          partial.place(n, mma(rows.queries[line], b, partial.column_range(n, 16)));
        }
      }
      block.share(partial, 0);
      k.sync_block();

      // The softmax, and this slice's columns of the values.
      const VarFragmentC scores(k, partial);
      block.add_shared(scores, 0);
      rows.flash.rescale(rows.flash.weigh(scores, rows.units, block.exponents(stage), key));
      const std::vector<FragmentA> weights = to_a(*scores);
      FragmentC<> sums = *rows.flash.sums();
      for (int n = 0; n < kKeys; n += kFragmentDepth) {
        for (int line = 0; line < p.value_lines(); ++line) {
          const FragmentB b = load_b(k.lane(), Major::mn, slice_of(block, block.tile(stage, KvPage::values), n, line));
          sums.place(16 * line, mma(weights[n / kFragmentDepth], b, sums.column_range(16 * line, 16)));
        }
      }
      rows.flash.sums().set(sums);
      await_copies(k, 0);
      k.sync_block();
    });
  };
  block.run(1, attend, [&](int column) { return block.slice() * 16 + column * p.slices; });
  return k.finish();
}

}  // namespace bitmill::gpu
