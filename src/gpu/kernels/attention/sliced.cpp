// The choice of a sliced kernel and of its pieces, and the launch that joins those.
#include "gpu/kernels/attention/sliced.h"

#include <algorithm>

namespace bitmill::gpu {
namespace {

constexpr int kRun = 4;
constexpr int kJoinColumns = kRun * kWarpSize;  // for a block
constexpr int kPiecesAtOnce = 4;

struct PieceJoin {
  int dim = 0;
  int heads = 0;
  int warps = 0;
  TensorKind y;
  Variant variant;

  auto operator<=>(const PieceJoin&) const = default;
};

/// A block takes some columns of one query, and its warps share out the pieces.
Kernel join_sliced_pieces(const PieceJoin& p, const Target& target) {
  KernelBuilder k("join_pieces", target, {.threads = p.warps * kWarpSize});
  k.release_next_kernel();
  const Ptr<float> shared = k.shared<float>(p.warps * kJoinColumns) + k.lane() * kRun;
  const U32 query = k.block_index();
  const U32 column = k.block_index(1) * kJoinColumns + k.lane() * kRun;
  const U32 pieces = k.scalar<uint32_t>("pieces");
  const Ptr<float> log_sums = k.global<float>("log_sums") + query * pieces;
  k.await_previous_kernel();

  const auto over_pieces = [&](F32 initial, const std::function<F32(F32, F32)>& combine) {
    const Var<float> result = k.variable(initial);
    k.loop(k.lane(), pieces, kWarpSize, [&](U32 piece) { result.set(combine(*result, (log_sums + piece).load())); });
    return *result;
  };
  const F32 highest = warp_max(over_pieces(kNoScore, [](F32 a, F32 b) { return max(a, b); }));
  const F32 total = warp_sum(over_pieces(0.0F, [&](F32 a, F32 b) { return a + exp2(b - highest); }));

  const Vars<float> sums = k.variables<float>(kRun);
  k.loop(k.warp() * kPiecesAtOnce, pieces, p.warps * kPiecesAtOnce, [&](U32 first) {
    Vals<float> weights;
    std::vector<Vals<float>> terms;
    for (int i = 0; i < kPiecesAtOnce; ++i) {
      const U32 piece = min(first + i, pieces - 1);
      weights.push_back(select(first + i < pieces, exp2((log_sums + piece).load() - highest), 0.0F));
    }
    for (int i = 0; i < kPiecesAtOnce; ++i) {
      const TensorRef from = TensorRef(k, "partial", TensorKind::aligned_f32()).row(query * pieces + first + i);
      terms.push_back(
          k.values_if<float>((weights[i] > 0.0F) & (column < p.dim), kRun, [&] { return (from + column).load(kRun); }));
    }
    for (int i = 0; i < kPiecesAtOnce; ++i) {
      for (int j = 0; j < kRun; ++j) sums[j].set(fma(weights[i], terms[i][j], *sums[j]));
    }
  });
  (shared + k.warp() * kJoinColumns).store(read(sums));
  k.sync_block();

  k.when((k.warp() == 0) & (column < p.dim), [&] {
    Vals<float> y = read(sums);
    for (int warp = 1; warp < p.warps; ++warp) {
      const Vals<float> term = (shared + warp * kJoinColumns).load(kRun);
      for (int j = 0; j < kRun; ++j) y[j] = y[j] + term[j];
    }
    const U32 head = query % p.heads;
    const F32 factor = reciprocal(total) * p.variant.share_of_keys(k, head, highest + log2(total));
    for (F32& v : y) v = v * factor;
    (TensorRef(k, "y", p.y).row(query / p.heads) + (head * p.dim + column)).store(y);
  });
  return k.finish();
}

bool suits_wgmma(const KvPage& page, const Target& target) {
  return target.is_hopper() && page.latent > 0 && page.latent % (2 * SlicedProblem::kLineColumns) == 0;
}

/// Sparse rows differ in their keys from token to token, so a block keeps to one.
int rows_with_mma(const FlashAttentionProblem& problem) {
  int rows = 2 * kFragmentRows;
  while (problem.variant.is_sparse() && problem.group % rows != 0) --rows;
  return rows;
}

}  // namespace

void launch_sliced_attention(const Attention& op, const FlashAttentionProblem& problem, Args args, Plan& plan) {
  const bool has_wgmma = suits_wgmma(problem.page, plan.target());
  SlicedProblem p =
      has_wgmma ? SlicedProblem{problem, 64, 2, 5, 2} : SlicedProblem{problem, rows_with_mma(problem), 4, 2, 1};
  const int64_t rows = op.q.rows;
  const int64_t sequences = op.batch.page_table.rows;
  const int heads = problem.page.heads * problem.group;
  const int dim = problem.page.value_dim();

  // Enough pieces to fill the SMs, and a few more so that no long context is left alone with one. Only the device
  // knows their lengths, and so how many of those each one uses; here the width of the page table stands in.
  constexpr int64_t kPagesInLongPiece = 64;
  constexpr int64_t kMostLongPieces = 8;
  constexpr int64_t kMostPartialBytes = 64 << 20;
  const int64_t pages =
      problem.variant.is_sparse()
          ? std::min(op.batch.page_table.cols, op.variant.blocks.chosen.cols * op.variant.blocks.size / kPageTokens + 2)
          : op.batch.page_table.cols;
  const int64_t busy = problem.page.heads *
                       std::max(sequences * ceil_div(problem.group, p.rows), ceil_div(rows * problem.group, p.rows));
  const int64_t to_fill = std::max<int64_t>(1, plan.target().sm_count / busy);
  const int64_t to_balance =
      busy <= 2 * plan.target().sm_count ? std::min(pages / kPagesInLongPiece, kMostLongPieces) : 1;
  const int64_t most = op.batch_invariant ? 1 : std::min(pages / 2, kMostPartialBytes / (rows * heads * dim * 4));
  const int64_t pieces = std::max<int64_t>(1, std::min(std::max(to_fill, to_balance), most));

  p.in_pieces = pieces > 1;
  if (p.in_pieces) {
    args.tensor("partial", plan.scratch_tensor(DType::f32, rows * heads * pieces, dim));
    args.pointer("log_sums", plan.scratch(rows * heads * pieces * size_of(DType::f32)));
  }
  const int64_t blocks = FlashBlock::count(problem, p.rows, rows, sequences);
  args.integer("single_rows", 0).integer("blocks", blocks).integer("pieces", pieces).integer("pieces_to_fill", to_fill);
  plan.launch(has_wgmma ? sliced_attention_sm90 : sliced_attention_sm80, p, {blocks, pieces}, args);
  if (!p.in_pieces) return;
  const int warps = pieces <= 2 * kPiecesAtOnce ? 1 : 8;
  plan.launch(join_sliced_pieces, PieceJoin{dim, heads, warps, op.y, problem.variant},
              {rows * heads, ceil_div(dim, kJoinColumns)}, std::move(args));
}

}  // namespace bitmill::gpu
