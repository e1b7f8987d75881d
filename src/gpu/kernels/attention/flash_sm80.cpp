// Flash attention with mma, for every card and head size. One buffer holds the keys and one the values: each is
// refilled while the warps work on the other.
#include "base/sizes.h"
#include "gpu/kernels/attention/flash.h"
#include "gpu/lang/async.h"

namespace bitmill::gpu {
namespace {

constexpr int kWarps = kCopyThreads / kWarpSize;
constexpr int kStep = 16;
constexpr int kMostKeys = 64;
constexpr int kMostSums = 288;     // columns of scores and of output that a warp has registers for
constexpr int kMostColumns = 256;  // of the output, in one warp's registers

struct FlashShape {
  FlashShape(const FlashAttentionProblem& problem, const Target& target)
      : dim(problem.page.head_dim),
        slices(ceil_div(dim, kMostColumns)),
        columns(round_up(dim / slices, kStep)),
        row_tiles(dim <= 128 ? 2 : 1),
        rows(kWarps * row_tiles * kStep),
        keys(slices > 1                                      ? kStep
             : row_tiles * (columns + kMostKeys) > kMostSums ? kMostKeys / 2
                                                             : kMostKeys) {
    const int key_pitch = SharedRows::padded_pitch(2 * dim);
    const int value_pitch = SharedRows::padded_pitch(2 * columns);
    while (rows * key_pitch + keys * (key_pitch + value_pitch) > target.shared_bytes_per_block && keys > kStep)
      keys /= 2;
  }

  int dim;
  int slices;     // a wide head's output is shared between two blocks, which both work out the scores
  int columns;    // of a slice
  int row_tiles;  // for each warp. Two halve the reads of shared memory
  int rows;
  int keys;
};

/// Adds a (16x16) times b (16x16, as two B fragments) to the two C fragments from `first` on.
void multiply(Vals<float>& sums, int first, const Vals<uint32_t>& a, const Vals<uint32_t>& b) {
  for (int i = 0; i < 2; ++i) {
    std::ranges::copy(mma(a, slice(b, 2 * i, 2), slice(sums, first + 4 * i, 4)), sums.begin() + first + 4 * i);
  }
}

std::vector<Vars<float>> scores(KernelBuilder& k, const FlashShape& shape, const SharedRows& queries,
                                const SharedRows& keys) {
  const U32 lane = k.lane();
  const Bytes query_row = queries.at(k.warp() * (shape.row_tiles * kStep) + lane % 16, lane / 16);
  const Bytes key_row = keys.at(lane % 8 + lane / 16 * 8, lane / 8 % 2);
  std::vector<Vals<float>> sums(shape.row_tiles, Vals<float>(shape.keys / 2));
  for (int d = 0; d < shape.dim; d += kStep) {
    std::vector<Vals<uint32_t>> a(shape.row_tiles);
    for (int r = 0; r < shape.row_tiles; ++r) a[r] = load_matrices(query_row + r * kStep * queries.pitch + 2 * d, 4);
    for (int n = 0; n < shape.keys; n += kStep) {
      const Vals<uint32_t> b = load_matrices(key_row + n * keys.pitch + 2 * d, 4);
      for (int r = 0; r < shape.row_tiles; ++r) multiply(sums[r], n / 2, a[r], b);
    }
  }
  std::vector<Vars<float>> result(shape.row_tiles);
  for (int r = 0; r < shape.row_tiles; ++r) {
    for (const F32& v : sums[r]) result[r].push_back(k.variable(v));
  }
  return result;
}

void add_values(KernelBuilder& k, const FlashShape& shape, const std::vector<FlashRows>& rows,
                const std::vector<Vals<uint32_t>>& weights, const SharedRows& values) {
  const Bytes value_row = values.at(k.lane() % 16, k.lane() / 16);
  std::vector<Vals<float>> sums(shape.row_tiles);
  for (int r = 0; r < shape.row_tiles; ++r) sums[r] = read(rows[r].sums());
  for (int n = 0; n < shape.keys; n += kStep) {
    for (int d = 0; d < shape.columns; d += kStep) {
      const Vals<uint32_t> b = load_matrices(value_row + n * values.pitch + 2 * d, 4, true);
      for (int r = 0; r < shape.row_tiles; ++r) multiply(sums[r], d / 2, slice(weights[r], n / 4, 4), b);
    }
  }
  for (int r = 0; r < shape.row_tiles; ++r) assign(rows[r].sums(), sums[r]);
}

Kernel flash_attention(const FlashAttentionProblem& p, const Target& target) {
  const FlashShape shape(p, target);
  KernelBuilder k("flash_attention", target, {.threads = kCopyThreads, .blocks_per_sm = 2});
  k.release_next_kernel();
  const SharedRows queries = SharedRows::padded(k, shape.rows, 2 * shape.dim);
  const SharedRows keys = SharedRows::padded(k, shape.keys, 2 * shape.dim);
  const SharedRows values = SharedRows::padded(k, shape.keys, 2 * shape.columns);
  const FlashBlock block(k, p, shape.rows, k.block_index());
  const U32 slice_index = shape.slices > 1 ? k.block_index(1) : U32(0);
  const U32 first_column = slice_index * (shape.dim - shape.columns);
  const auto await_tile = [&] {
    commit_copies(k);
    await_copies(k, 0);
    k.sync_block();
  };
  k.await_previous_kernel();

  k.when(block.has_rows(), [&] {
    const U32 begin = block.keys().first / shape.keys * shape.keys;
    const U32 end = block.keys().last + 1;
    block.fetch_queries(k.thread_index(), queries, 0, shape.rows);
    Vars<uint32_t> pages;
    for (const U32& page : block.pages(begin, shape.keys)) pages.push_back(k.variable(page));
    block.fetch(k.thread_index(), keys, KvPage::keys, begin, shape.keys, read(pages), 0, shape.dim);
    std::vector<FlashRows> rows;
    rows.reserve(shape.row_tiles);
    for (int r = 0; r < shape.row_tiles; ++r) {
      rows.emplace_back(k, p, block, (k.warp() * shape.row_tiles + r) * kStep, shape.columns);
    }

    k.loop(begin, end, shape.keys, [&](U32 key) {
      const U32 next = key + shape.keys;
      await_tile();
      block.fetch(k.thread_index(), values, KvPage::values, key, shape.keys, read(pages), first_column, shape.columns);
      assign(pages, block.pages(next, shape.keys));
      const std::vector<Vars<float>> tile = scores(k, shape, queries, keys);
      // Before the barrier, or ptxas moves the products past it and spills their operands.
      std::vector<Vals<uint32_t>> weights(shape.row_tiles);
      for (int r = 0; r < shape.row_tiles; ++r) {
        rows[r].rescale(rows[r].weigh(tile[r], key));
        weights[r] = weight_fragments(tile[r]);
      }
      await_tile();
      k.when(next < end,
             [&] { block.fetch(k.thread_index(), keys, KvPage::keys, next, shape.keys, read(pages), 0, shape.dim); });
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
