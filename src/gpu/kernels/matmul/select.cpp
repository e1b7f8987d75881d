// Which kernels a matmul becomes.
//
//   weights        rows    kernels
//   tiles          1       streaming
//   tiles          to 8    make fragments, batch
//   tiles          more    (sort,) pack, tiled (, combine)
//   file layout    few     file matvec
//   file layout    many    f32: f32 matmul; others: repack a slab into scratch, then as for tiles
//
// A batch-invariant op takes one kernel whatever its rows: tiled without a split of K, whose sums are then the same for
// every block size, or the file matvec.
#include <algorithm>

#include "gpu/kernels/apple/matmul.h"
#include "gpu/kernels/lower.h"
#include "gpu/kernels/matmul/batch.h"
#include "gpu/kernels/matmul/streaming.h"
#include "gpu/kernels/matmul/tiled.h"
#include "gpu/kernels/portable/file_matmul.h"
#include "gpu/kernels/tiles/row_scales.h"

namespace bitmill::gpu {
namespace {

constexpr int64_t kSlabBytes = 128 << 20;

Matmul narrowed(Matmul op, int64_t first_output, int64_t outputs) {
  op.y = op.y.col_range(first_output, outputs);
  if (op.bias) op.bias = op.bias.col_range(first_output, outputs);
  return op;
}

ir::MmaKind mma_kind(const Matmul& op, const Segment& segment) {
  const bool all_bf16 = op.x.dtype == DType::bf16 && segment.matrix.format->code.encoding == Encoding::bf16;
  return all_bf16 ? ir::MmaKind::bf16 : ir::MmaKind::f16;
}

bool is_tiled(const Segment& segment) { return segment.tiles.has_value(); }

/// Whether the op is one of the two forms of expert matmul that the streaming kernel has, on few enough tokens that
/// they seldom share an expert.
bool streams_experts(const Matmul& op, const Segment& segment) {
  const Tensor& ids = op.expert_ids;
  const int64_t pairs = ids.rows * ids.cols;
  if (op.batch_invariant || ids.cols > kWarpSize || (ids.rows > 1 && 4 * pairs > segment.experts)) return false;
  if (!op.expert_mix) return op.x.rows == ids.rows;
  return op.x.rows == pairs && !op.norm && !segment.gated && op.activation == Activation::none;
}

/// Returns false, having planned nothing, unless a streaming kernel can take all the segments in one launch.
bool lower_few_rows(const Matmul& op, std::span<const Segment> segments, Plan& plan) {
  if (op.batch_invariant || op.x.rows > kBatchRows || !std::ranges::all_of(segments, is_tiled)) return false;
  if (op.x.rows == 1 && lower_streaming(op, segments, plan)) return true;
  const auto width = [](const Segment& segment) { return segment.tiles->cols(); };
  if (std::ranges::adjacent_find(segments, std::not_equal_to(), width) != segments.end()) return false;
  lower_batch(op, segments, plan);
  return true;
}

class MatmulLowering {
 public:
  explicit MatmulLowering(Plan& plan) : plan_(plan) {}

  /// The op's y and bias are the segment's own.
  void lower(const Matmul& op, Segment segment) {
    segment.first_output = 0;
    if (!segment.tiles) return from_file_layout(op, segment);
    if (!op.expert_ids && lower_few_rows(op, {&segment, 1}, plan_)) return;
    if (op.expert_ids && streams_experts(op, segment) && lower_streaming(op, {&segment, 1}, plan_)) return;
    tiled(op, segment);
  }

 private:
  void tiled(const Matmul& op, const Segment& segment) {
    const ir::MmaKind kind = mma_kind(op, segment);
    const int cols = segment.tiles->cols();
    const bool reuse = packed_ && !op.expert_ids && packed_->format.tile_cols == cols && packed_->format.kind == kind;
    const int64_t pairs = product_rows(op);
    const TiledShape shape = choose_tiled_shape(op, segment, reuse ? packed_->format.block_tokens : 0, plan_.target());
    if (!reuse) packed_ = lower_pack(op, segment.experts, {cols, shape.block_tokens, kind}, plan_);
    if (!op.expert_mix) return lower_tiled(op, segment, *packed_, shape, plan_);
    Matmul each = op;
    each.y = plan_.scratch_tensor(DType::f32, pairs, op.y.cols);
    each.accumulate = false;
    lower_tiled(each, segment, *packed_, shape, plan_);
    lower_combine(each.y, *packed_, op, plan_);
  }

  void from_file_layout(const Matmul& op, const Segment& segment) {
    const Matrix& matrix = segment.matrix;
    const FileWeights weights{matrix, segment.experts, segment.gated};
    const bool is_f32 = matrix.format->code.encoding == Encoding::f32;
    if (op.expert_ids || op.batch_invariant || op.x.rows <= most_file_matvec_rows(matrix, plan_.target())) {
      return lower_file_matvec(op, weights, plan_);
    }
    if (is_f32) return lower_f32_matmul(op, weights, plan_);

    Segment slab{matrix, TileLayout(*matrix.format, matrix.cols)};
    const int64_t slab_rows = round_up(ceil_div(kSlabBytes, slab.row_tile_bytes()), 16) * kTileRows;
    slab.matrix.rows = std::min(matrix.rows, slab_rows);
    std::byte* tiles = plan_.scratch(slab.expert_tile_bytes());
    slab.matrix.streams[0] = tiles;
    slab.transient = true;
    // The caller may change these weights at any time, so they are measured at each use.
    const bool measured = may_need_row_scales(*matrix.format) && mma_kind(op, slab) == ir::MmaKind::f16;
    std::byte* row_scales = measured ? plan_.scratch(row_scale_bytes(slab) + 4) : nullptr;
    slab.row_scales = row_scales;
    for (int64_t first = 0; first < matrix.rows; first += slab_rows) {
      slab.matrix.rows = std::min(matrix.rows - first, slab_rows);
      lower_repack(matrix.row_range(first, slab.matrix.rows), nullptr, *slab.tiles, tiles, plan_);
      if (measured) lower_row_scales(slab, row_scales, plan_);
      tiled(narrowed(op, first, slab.matrix.rows), slab);
    }
  }

  Plan& plan_;
  std::optional<Packed> packed_;  // segments share it where they can
};

}  // namespace

void lower(const Matmul& op, Plan& plan) {
  if (plan.target().is_apple()) return apple::lower_matmul(op, plan);
  std::vector<Segment> segments = segments_of(op.w);
  if (!op.expert_ids) {
    for (Segment& segment : segments) segment = segment.expert(op.w.expert);
    if (lower_few_rows(op, segments, plan)) return;
  }
  MatmulLowering lowering(plan);
  for (const Segment& segment : segments)
    lowering.lower(narrowed(op, segment.first_output, segment.outputs()), segment);
}

}  // namespace bitmill::gpu
