// Which kernels a matmul becomes.
//
//   weights        rows    kernels
//   tiles          1       streaming
//   tiles          to 8    (make fragments,) batch
//   tiles          more    (pack,) tiled (, add the splits)
//   experts' tiles few     streaming, which also does the `Route` before it
//   experts' tiles more    (sort,) pack, tiled (, mix)
//   file layout    few     file matvec
//   file layout    many    f32: f32 matmul; others: repack a slab into scratch, then as for tiles
//
// The op before leaves x packed where it can (`format_for_next_op`), and the launch that packs is then left out.
//
// A batch-invariant op takes one kernel whatever its rows: tiled with a split of K that the weights alone decide, whose
// sums are then the same for every block size, or the file matvec.
#include <algorithm>
#include <utility>

#include "gpu/kernels/apple/matmul.h"
#include "gpu/kernels/lower.h"
#include "gpu/kernels/matmul/batch.h"
#include "gpu/kernels/matmul/epilogue.h"
#include "gpu/kernels/matmul/pack.h"
#include "gpu/kernels/matmul/streaming.h"
#include "gpu/kernels/matmul/tiled.h"
#include "gpu/kernels/portable/file_matmul.h"
#include "gpu/kernels/portable/route.h"
#include "gpu/kernels/tiles/row_scales.h"

namespace bitmill::gpu {
namespace {

constexpr int64_t kSlabBytes = 128 << 20;

/// Whether the op is one of the two forms of expert matmul that the streaming kernel has, on few enough tokens that
/// reading an expert for each pair costs less than sorting them. On Hopper, pairs that share an expert meet in L2.
bool streams_experts(const Matmul& op, const Segment& segment, const Target& target) {
  const Tensor& ids = op.expert_ids;
  const int64_t pairs = ids.rows * ids.cols;
  const int64_t most_pairs = segment.experts * (target.is_hopper() ? 3 : 1) / 4;
  if (op.batch_invariant || ids.cols > kWarpSize || (ids.rows > 1 && rounded_rows(ids.rows) * ids.cols > most_pairs))
    return false;
  if (!op.expert_mix) return op.x.rows == ids.rows;
  return op.x.rows == pairs && !op.norm && !segment.gated && op.activation == Activation::none;
}

/// Whether the segments read the same packed activations, and so take one launch.
bool share_launch(const Matmul& op, std::span<const Segment> segments, const Target& target) {
  return std::ranges::all_of(segments, [&](const Segment& segment) {
    return segment.tiles && segment.tiles->cols() == segments[0].tiles->cols() &&
           operand_kind(op, segment, target) == operand_kind(op, segments[0], target);
  });
}

bool is_few_rows(const Matmul& op) { return !op.expert_ids && !op.batch_invariant && op.x.rows <= kBatchRows; }

PackFormat fragments_for(const Matmul& op, const Segment& segment) {
  return {PackedForm::fragments, static_cast<int>(op.x.cols), segment.tiles->cols(), op.norm.weight};
}

PackFormat blocks_for(const Matmul& op, const Segment& segment, const TiledShape& shape, const Target& target) {
  return {.form = PackedForm::blocks,
          .cols = static_cast<int>(op.x.cols),
          .tile_cols = segment.tiles->cols(),
          .norm = op.norm.weight,
          .block_tokens = shape.block_tokens,
          .kind = operand_kind(op, segment, target),
          .fixed_order = op.batch_invariant && op.norm && !op.expert_ids};
}

class MatmulLowering {
 public:
  /// `whole` says that a single call of `lower` writes all of the op's y.
  MatmulLowering(Plan& plan, bool whole) : plan_(plan), whole_(whole) {
    if (const auto* packed = plan.handed_over<Packed>()) packed_ = *packed;
  }

  /// The segments share a launch, or there is one. The op's y and bias are theirs.
  void lower(const Matmul& op, std::span<const Segment> segments) {
    if (!segments[0].tiles) return from_file_layout(op, segments[0]);
    if (op.expert_ids) {
      if (!streams_experts(op, segments[0], plan_.target()) || !lower_streaming(op, segments, plan_))
        experts(op, segments);
      return;
    }
    if (!is_few_rows(op)) return tiled(op, segments);
    if (op.x.rows == 1 && lower_streaming(op, segments, plan_)) return;
    lower_batch(op, segments, packed(op, fragments_for(op, segments[0])), wanted_next(op), plan_);
  }

 private:
  [[nodiscard]] PackFormat wanted_next(const Matmul& op) const {
    return whole_ ? format_for_next_op(op.y, plan_) : PackFormat();
  }

  const Packed& packed(const Matmul& op, const PackFormat& format) {
    if (packed_.format != format) {
      packed_ = Packed(format, op.norm, op.x.rows, plan_);
      lower_pack(Rows(op.x), packed_, plan_);
    }
    return packed_;
  }

  void tiled(const Matmul& op, std::span<const Segment> segments) {
    const TiledShape shape = choose_tiled_shape(op, segments, 0, plan_.target());
    const Packed& x = packed(op, blocks_for(op, segments[0], shape, plan_.target()));
    lower_tiled(op, segments, x, shape, shape.splits > 1 ? wanted_next(op) : PackFormat(), plan_);
  }

  void experts(const Matmul& op, std::span<const Segment> segments) {
    const auto* earlier = plan_.handed_over<ExpertGroups>();
    const TiledShape shape =
        choose_tiled_shape(op, segments, earlier != nullptr ? earlier->sort.block_tokens : 0, plan_.target());
    const bool sorted = earlier != nullptr && earlier->sort.block_tokens == shape.block_tokens;
    const ExpertGroups groups =
        sorted ? *earlier : ExpertGroups(op.expert_ids, segments[0].experts, shape.block_tokens, plan_);
    Packed x(blocks_for(op, segments[0], shape, plan_.target()), op.norm, groups.most_places, plan_);
    x.groups = groups;
    Matmul each = op;
    if (op.expert_mix) {
      each.y = allocate_terms(product_rows(op), op.y.cols, plan_);
      each.accumulate = false;
    }
    lower_pack_pairs(op.x, x, sorted, each.accumulate ? Tensor() : each.y, plan_);
    lower_tiled(each, segments, x, shape, {}, plan_);
    if (op.expert_mix) {
      lower_sum(mixed_rows(each.y, op), wanted_next(op), shape.footprint == Footprint::chained, plan_);
    } else if (whole_) {
      groups.offer_to_next_op(plan_);
    }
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
    const bool measured =
        may_need_row_scales(*matrix.format) && operand_kind(op, slab, plan_.target()) == ir::MmaKind::f16;
    std::byte* row_scales = measured ? plan_.scratch(row_scale_bytes(slab) + 4) : nullptr;
    slab.row_scales = row_scales;
    whole_ = whole_ && matrix.rows <= slab_rows;
    for (int64_t first = 0; first < matrix.rows; first += slab_rows) {
      slab.matrix.rows = std::min(matrix.rows - first, slab_rows);
      lower_repack(matrix.row_range(first, slab.matrix.rows), nullptr, *slab.tiles, tiles, plan_);
      if (measured) lower_row_scales(slab, row_scales, plan_);
      tiled(narrowed(op, first, slab.matrix.rows), {&slab, 1});
    }
  }

  Plan& plan_;
  bool whole_;
  Packed packed_;  // the op before may have left it, and segments share it where they can
};

}  // namespace

PackFormat format_for_next_op(const Tensor& y, const Plan& plan) {
  const Matmul* next = plan.next_matmul();
  if (next == nullptr || plan.target().is_apple()) return {};
  if (!same_view(next->x, y) || y.dtype != DType::f32 || next->expert_ids) return {};
  if (y.rows == 1 && is_few_rows(*next)) return {};
  const std::vector<Segment>& segments = segments_of(next->w);
  if (!share_launch(*next, segments, plan.target()) || y.cols % segments[0].tiles->cols() != 0) return {};
  if (is_few_rows(*next)) return fragments_for(*next, segments[0]);
  return blocks_for(*next, segments[0], choose_tiled_shape(*next, segments, 0, plan.target()), plan.target());
}

// The matmul decides whether it does the routing too.
void lower(const Route& op, Plan& plan) {
  const Matmul* next = plan.next_matmul();
  if (next == nullptr || plan.target().is_apple() || next->expert_mix || !can_fuse(op, *next)) {
    return launch_route(op, plan);
  }
  plan.hand_over(FusedRoute{op}, plan.scratch(0), 0);
}

void lower(const Matmul& op, Plan& plan) {
  if (plan.target().is_apple()) return apple::lower_matmul(op, plan);
  std::vector<Segment> segments = segments_of(op.w);
  if (const auto* route = plan.handed_over<FusedRoute>()) {
    const bool streams = segments.size() == 1 && segments[0].tiles && streams_experts(op, segments[0], plan.target());
    if (streams && lower_streaming(op, segments, plan, route)) return;
    if (!route->stored) launch_route(route->op, plan);
  }
  if (!op.expert_ids) {
    for (Segment& segment : segments) segment = segment.expert(op.w.expert);
    const bool all_tiled = std::ranges::all_of(segments, [](const Segment& s) { return s.tiles.has_value(); });
    if (op.x.rows == 1 && is_few_rows(op) && all_tiled && lower_streaming(op, segments, plan)) return;
    if (share_launch(op, segments, plan.target())) return MatmulLowering(plan, true).lower(op, segments);
  }
  MatmulLowering lowering(plan, segments.size() == 1);
  for (Segment& segment : segments) {
    const Matmul own = narrowed(op, std::exchange(segment.first_output, 0), segment.outputs());
    lowering.lower(own, {&segment, 1});
  }
}

}  // namespace bitmill::gpu
