// Flash attention with wgmma. One warpgroup copies tiles into a ring, and two take 64 rows each. The two take turns to
// start the scores of a tile and the values of the one before it, so that the tensor cores work through each softmax.
//
// The launch has a block for each SM, which goes through many FlashBlocks: the copies run ahead into the next one.
#include "gpu/kernels/attention/flash_pipeline.h"
#include "gpu/kernels/attention/flash_rows.h"

namespace bitmill::gpu {
namespace {

using namespace flash_sm90;

void start_scores(const Pipeline& pipe, U32 number, const std::vector<FragmentA>& queries, const VarFragmentC& scores) {
  const RowTile tile = pipe.tile(number);
  const SwizzledTile keys(tile.start(), false, 16, tile.group_bytes());
  pipe.tiles.await(number);
  fence_wgmma(pipe.k);
  for (int step = 0; step < std::ssize(queries); ++step) {
    const int byte = 2 * kFragmentDepth * step;
    wgmma(scores, queries[step],
          keys + (byte / RowTile::kLineBytes * RowTile::kBlockBytes + byte % RowTile::kLineBytes), step > 0);
  }
  commit_wgmma(pipe.k);
}

void start_values(const Pipeline& pipe, U32 number, const Vals<uint32_t>& weights, const VarFragmentC& sums) {
  const RowTile tile = pipe.tile(number);
  const SwizzledTile values(tile.start(), true, RowTile::kBlockBytes, tile.group_bytes());
  pipe.tiles.await(number);
  fence_wgmma(pipe.k);
  for (int n = 0; n < kTileKeys; n += kFragmentDepth) {
    wgmma(sums, FragmentA(slice(weights, n / 4, 4)), values + n / RowTile::kGroupRows * tile.group_bytes());
  }
  commit_wgmma(pipe.k);
}

void consume(const Pipeline& pipe) {
  KernelBuilder& k = pipe.k;
  const U32 group = k.warp() / kGroupWarps;
  const Var<uint32_t> next = k.variable<uint32_t>();
  const Var<uint32_t> turn = k.variable(1 - group);
  pipe.for_each_block(false, [&](const FlashBlock& block, U32 number) {
    // The queries go into registers, which frees their buffer for the next block's.
    const FlashRows rows(k, pipe.p, block, k.warp() * kFragmentRows, pipe.dim);
    const RowTile shared_queries = PackedQuery::rows(pipe.queries.at(number), pipe.dim);
    pipe.queries.await(number);
    std::vector<FragmentA> queries;
    for (int d = 0; d < pipe.dim; d += kFragmentDepth) {
      queries.push_back(load_a(k.lane(), Major::k, [&](U32 line, U32 column) {
        return shared_queries.at(block.real_row(k.warp() * kFragmentRows + line), 2 * d, column * 2);
      }));
    }
    const FlashRows::PerRow units = rows.load_units(shared_queries);
    pipe.queries.release(number);

    const VarFragmentC scores(k, kTileKeys);
    const Vars<uint32_t> weights = k.variables<uint32_t>(kTileKeys / 4);
    const auto weigh = [&](U32 key, int pending) {
      const TileExponents exponents(k, pipe.exponents(*next), kTileKeys);
      await_wgmma(k, pending);
      pipe.tiles.release(*next);
      return rows.weigh(scores, units, exponents, key);
    };
    const auto keep_weights = [&] {
      int first = 0;
      for (const FragmentA& step : to_a(*scores)) assign(slice(weights, 4 * first++, 4), step.registers());
    };

    // The first tile has no values before it, and no sums to rescale.
    start_scores(pipe, *next, queries, scores);
    weigh(first_key(block), 0);
    keep_weights();

    k.loop(first_key(block) + kTileKeys, block.keys().last + 1, kTileKeys, [&](U32 key) {
      const U32 earlier_values = *next + 1;
      next.add(2);
      pipe.turns[group].await(*turn);
      start_scores(pipe, *next, queries, scores);
      start_values(pipe, earlier_values, read(weights), rows.sums());
      k.when(k.lane() == 0, [&] { pipe.turns[1 - group].arrive(); });
      turn.set(*turn ^ 1);

      const FlashRows::PerRow factors = weigh(key, 1);
      await_wgmma(k, 0);
      pipe.tiles.release(earlier_values);
      rows.rescale(factors);
      keep_weights();
    });

    start_values(pipe, *next + 1, read(weights), rows.sums());
    await_wgmma(k, 0);
    pipe.tiles.release(*next + 1);
    next.add(2);
    rows.write();
  });
}

Kernel flash_attention(const FlashAttentionProblem& problem, const Target& target) {
  KernelBuilder k("flash_attention_wgmma", target, {.threads = (kConsumerWarps + kGroupWarps) * kWarpSize});
  k.release_next_kernel();
  const Pipeline pipe(k, problem);
  const int producer_registers = problem.page.quantized() ? 56 : 40;
  k.when(
      k.warp() >= kConsumerWarps,
      [&] {
        lower_register_count(k, producer_registers);
        produce(pipe);
      },
      [&] {
        raise_register_count(k, (504 - producer_registers) / 2);
        consume(pipe);
      });
  return k.finish();
}

}  // namespace

void launch_flash_sm90(const FlashAttentionProblem& problem, int64_t rows, int64_t sequences, Args args, Plan& plan) {
  const int64_t blocks = FlashBlock::count(problem, kBlockRows, rows, sequences);
  plan.launch(flash_attention, problem, {std::min<int64_t>(blocks, plan.target().sm_count)},
              args.integer("blocks", blocks));
}

}  // namespace bitmill::gpu
