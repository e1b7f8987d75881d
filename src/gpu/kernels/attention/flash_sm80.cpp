// Flash attention with mma, for every card and head size. One buffer holds the keys and one the values: each is
// refilled while the warps work on the other.
#include "gpu/kernels/attention/flash_rows.h"
#include "gpu/kernels/attention/packed_head.h"

namespace bitmill::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kMostKeys = 64;
constexpr int kMostSums = 288;     // columns of scores and of output that a warp has registers for
constexpr int kMostColumns = 256;  // of the output, in one warp's registers

struct FlashShape {
  FlashShape(const FlashAttentionProblem& problem, const Target& target)
      : dim(problem.page.head_dim),
        slices(ceil_div(dim, kMostColumns)),
        columns(round_up(dim / slices, kFragmentDepth)),
        row_tiles(dim <= 128 ? 2 : 1),
        rows(kWarps * row_tiles * kFragmentRows),
        keys(slices > 1                                      ? kFragmentDepth
             : row_tiles * (columns + kMostKeys) > kMostSums ? kMostKeys / 2
                                                             : kMostKeys) {
    const int token_bytes = RowTile::padded_pitch(2 * dim) + RowTile::padded_pitch(2 * columns) + 4;
    while (rows * PackedQuery::pitch(dim) + keys * token_bytes > target.shared_bytes_per_block &&
           keys > kFragmentDepth) {
      keys /= 2;
    }
  }

  int dim;
  int slices;     // a wide head's output is shared between two blocks, which both work out the scores
  int columns;    // of a slice
  int row_tiles;  // for each warp. Two halve the reads of shared memory
  int rows;
  int keys;
};

RowTile allocate_rows(KernelBuilder& k, int rows, int columns) {
  return RowTile::padded(k.shared<uint8_t>(rows * RowTile::padded_pitch(2 * columns)), 2 * columns);
}

void fetch_queries(KernelBuilder& k, const FlashBlock& block, const RowTile& to, int pitch) {
  k.loop(k.thread_index() * RowTile::kUnitBytes, block.row_count() * pitch, kThreads * RowTile::kUnitBytes,
         [&](U32 byte) { copy_async(to.start() + byte, block.queries() + byte); });
}

void fetch_exponents(KernelBuilder& k, const FlashBlock& block, Ptr<uint32_t> to, U32 first_key, int count,
                     const Vals<uint32_t>& pages) {
  const U32 token = k.thread_index() * (RowTile::kUnitBytes / 4);
  k.when(token < count, [&] {
    const U32 page = select(token < KvPage::kTokens, pages.front(), pages.back());
    copy_async((to + token).as<uint8_t>(), block.exponents(page, first_key + token));
  });
}

/// Q K^T, for each of the warp's tiles of rows.
std::vector<FragmentC<>> scores(KernelBuilder& k, const FlashShape& shape, const RowTile& queries,
                                const RowTile& keys) {
  const RowTile own = queries.from(k.warp() * (shape.row_tiles * kFragmentRows));
  std::vector sums(shape.row_tiles, FragmentC<>::zeros(shape.keys));
  for (int d = 0; d < shape.dim; d += kFragmentDepth) {
    std::vector<FragmentA> a;
    for (int r = 0; r < shape.row_tiles; ++r)
      a.push_back(load_a(k.lane(), Major::k, own.from(r * kFragmentRows).tile(d)));
    for (int n = 0; n < shape.keys; n += 16) {
      const FragmentB b = load_b(k.lane(), Major::k, keys.from(n).tile(d));
      for (int r = 0; r < shape.row_tiles; ++r) sums[r].place(n, mma(a[r], b, sums[r].column_range(n, 16)));
    }
  }
  return sums;
}

/// O += P V
void add_values(KernelBuilder& k, const FlashShape& shape, const std::vector<FlashRows>& rows,
                const std::vector<std::vector<FragmentA>>& weights, const RowTile& values) {
  std::vector<FragmentC<>> sums;
  for (const FlashRows& tile : rows) sums.push_back(*tile.sums());
  for (int n = 0; n < shape.keys; n += kFragmentDepth) {
    for (int d = 0; d < shape.columns; d += 16) {
      const FragmentB b = load_b(k.lane(), Major::mn, values.from(n).tile(d));
      for (int r = 0; r < shape.row_tiles; ++r) {
        sums[r].place(d, mma(weights[r][n / kFragmentDepth], b, sums[r].column_range(d, 16)));
      }
    }
  }
  for (int r = 0; r < shape.row_tiles; ++r) rows[r].sums().set(sums[r]);
}

Kernel flash_attention(const FlashAttentionProblem& p, const Target& target) {
  const FlashShape shape(p, target);
  KernelBuilder k("flash_attention", target, {.threads = kThreads, .blocks_per_sm = 2});
  k.release_next_kernel();
  const RowTile queries = allocate_rows(k, shape.rows, shape.dim);
  const RowTile keys = allocate_rows(k, shape.keys, shape.dim);
  const RowTile values = allocate_rows(k, shape.keys, shape.columns);
  const Ptr<uint32_t> exponents = k.shared<uint32_t>(shape.keys);
  const FlashBlock block(k, p, shape.rows, k.block_index());
  const U32 slice_index = shape.slices > 1 ? k.block_index(1) : U32(0);
  const U32 first_column = slice_index * (shape.dim - shape.columns);
  const CopyThreads threads{k.thread_index(), kThreads};
  const auto await_tile = [&] {
    commit_copies(k);
    await_copies(k, 0);
    k.sync_block();
  };
  k.await_previous_kernel();

  k.when(block.has_rows(), [&] {
    const U32 begin = block.keys().first / shape.keys * shape.keys;
    const U32 end = block.keys().last + 1;
    Vars<uint32_t> pages;
    for (const U32& page : block.pages(begin, shape.keys)) pages.push_back(k.variable(page));
    const auto fetch_keys = [&](U32 key) {
      block.fetch(threads, keys, KvPage::keys, key, shape.keys, read(pages), 0, shape.dim);
      fetch_exponents(k, block, exponents, key, shape.keys, read(pages));
    };
    fetch_queries(k, block, queries, PackedQuery::pitch(shape.dim));
    fetch_keys(begin);
    std::vector<FlashRows> rows;
    rows.reserve(shape.row_tiles);
    for (int r = 0; r < shape.row_tiles; ++r) {
      rows.emplace_back(k, p, block, (k.warp() * shape.row_tiles + r) * kFragmentRows, shape.columns);
    }

    k.loop(begin, end, shape.keys, [&](U32 key) {
      // The keys have landed: weigh them while the values arrive.
      const U32 next = key + shape.keys;
      await_tile();
      block.fetch(threads, values, KvPage::values, key, shape.keys, read(pages), first_column, shape.columns);
      assign(pages, block.pages(next, shape.keys));
      std::vector<VarFragmentC> tiles;
      for (const FragmentC<>& tile : scores(k, shape, queries, keys)) tiles.emplace_back(k, tile);
      const TileExponents tile_exponents(k, exponents, shape.keys);
      // Before the barrier, or ptxas moves the products past it and spills their operands.
      std::vector<std::vector<FragmentA>> weights;
      for (int r = 0; r < shape.row_tiles; ++r) {
        rows[r].rescale(rows[r].weigh(tiles[r], rows[r].load_units(queries), tile_exponents, key));
        weights.push_back(to_a(*tiles[r]));
      }

      // The values have landed: sum them while the next keys arrive.
      await_tile();
      k.when(next < end, [&] { fetch_keys(next); });
      add_values(k, shape, rows, weights, values);
    });
    const Bool overlaps = shape.slices * shape.columns > shape.dim ? slice_index == 1 : Bool(false);
    for (const FlashRows& tile : rows) tile.write(first_column, overlaps);
  });
  block.report_faults();
  return k.finish();
}

}  // namespace

void launch_flash_sm80(const FlashAttentionProblem& problem, int64_t rows, int64_t sequences, Args args, Plan& plan) {
  const FlashShape shape(problem, plan.target());
  const int64_t blocks = FlashBlock::count(problem, shape.rows, rows, sequences);
  plan.launch(flash_attention, problem, {blocks, shape.slices}, args.integer("blocks", blocks));
}

}  // namespace bitmill::gpu
