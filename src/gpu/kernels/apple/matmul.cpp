// Which kernels a matmul becomes on an Apple GPU: (sort,) (norm,) matvec or tiled for each part (, combine).
#include "gpu/kernels/apple/matmul.h"

#include "gpu/kernels/lower.h"
#include "gpu/kernels/matmul/pack.h"
#include "gpu/kernels/tiles/weights.h"

namespace bitmill::gpu::apple {
namespace {

constexpr int64_t kMostMatvecRows = 8;
constexpr int64_t kMostMatvecPairsPerExpert = 4;  // the matvec reads an expert again for each of its pairs

/// A thread's unit is the codes of adjacent bytes, enough of them to pay for decoding their scales.
FileLayout streaming_layout(const Matrix& matrix) {
  return FileLayout::by_codes(matrix, matrix.format->outer_scale || matrix.format->code.codebook != nullptr ? 64 : 32);
}

/// A thread's unit is its half of a step of the tiled kernel.
FileLayout tiling_layout(const Matrix& matrix) { return FileLayout::by_columns(matrix, 16); }

/// The op's y and bias are the part's own, and it has no norm and no mix. `sides` is the part, or gate and up.
void lower_part(const Matmul& op, std::span<const Segment> sides, int tile_tokens, const ExpertGroups* groups,
                Plan& plan) {
  const Matrix& first = sides.front().matrix;
  const Matrix& last = sides.back().matrix;
  const auto layout_of = tile_tokens > 0 ? tiling_layout : streaming_layout;
  Product product{.layout = layout_of(first),
                  .x = op.x,
                  .epilogue = {op, sides.size() == 2},
                  .slots = op.expert_ids ? static_cast<int>(op.expert_ids.cols) : 0,
                  .x_per_pair = op.expert_ids && op.x.rows != op.expert_ids.rows,
                  .scales_by_expert = op.expert_ids && sides.front().expert_scales != nullptr};
  Args args;
  for (int s = 0; s < kMaxStreams; ++s) {
    product.layout.alignment[s] = std::min(product.layout.alignment[s], layout_of(last).alignment[s]);
    args.pointer("w" + std::to_string(s), first.streams[s]);
    args.pointer("up" + std::to_string(s), last.streams[s]);
  }
  args.tensor("x", op.x).tensor("y", op.y).tensor("ids", op.expert_ids);
  Epilogue::pass(op, args);
  args.real("w_scale", first.scale).pointer("w_scales", sides.front().expert_scales);
  args.real("up_scale", last.scale).pointer("up_scales", sides.back().expert_scales);
  args.integer("experts", op.w.weights->shape().experts);
  args.integer("rows", op.y.rows).integer("outputs", op.y.cols);
  if (tile_tokens == 0) return launch_matvec(product, op.y.rows, op.y.cols, std::move(args), plan);
  launch_tiled(product, tile_tokens, groups, op.y.rows, op.y.cols, std::move(args), plan);
}

/// 0 for the matvec.
int choose_tile_tokens(const Matmul& op, const Target& target) {
  const int64_t matrices = op.expert_ids ? op.w.weights->shape().experts : 1;
  const int64_t rows = ceil_div(product_rows(op), matrices);
  if (op.batch_invariant || !target.has_simd_matrix) return 0;
  if (rows <= (op.expert_ids ? kMostMatvecPairsPerExpert : kMostMatvecRows)) return 0;
  return rows > 3 * kFewestTileTokens || (rows > kFewestTileTokens && rows <= kMostTileTokens) ? kMostTileTokens
                                                                                               : kFewestTileTokens;
}

}  // namespace

void Product::finish(KernelBuilder& k, U32 row, U32 output, F32 sum, F32 up, U32 expert, Bool real) const {
  const auto scale = [&](const std::string& name) {
    return scales_by_expert ? (k.constant<float>(name + "_scales") + select(real, expert, 0)).load()
                            : k.scalar<float>(name + "_scale");
  };
  const F32 scaled = sum * scale("w");
  const F32 scaled_up = up * scale("up");
  const OutputBias bias = epilogue.load_bias(k, output, select(real, expert, 0));
  const F32 value = select(real, epilogue.apply(scaled, scaled_up, bias), 0.0F);
  const TensorRef y = TensorRef(k, "y", epilogue.y).row(row) + output;
  y.store(epilogue.accumulate ? y.load() + value : value);
}

void lower_matmul(const Matmul& op, Plan& plan) {
  const WeightShape& shape = op.w.weights->shape();
  const int tile_tokens = choose_tile_tokens(op, plan.target());
  std::optional<ExpertGroups> groups;
  if (op.expert_ids && tile_tokens > 0) {
    const auto* earlier = plan.handed_over<ExpertGroups>();
    const bool sorted = earlier != nullptr && earlier->sort.block_tokens == tile_tokens;
    groups = sorted ? *earlier : ExpertGroups(op.expert_ids, shape.experts, tile_tokens, plan);
    if (!sorted) lower_sort(*groups, plan);
    groups->offer_to_next_op(plan);
  }

  Matmul product = op;
  if (op.norm) {  // once, and not again in every simdgroup
    product.x = plan.scratch_tensor(DType::f32, op.x.rows, op.x.cols);
    lower(Norm{.x = op.x, .y = product.x, .weight = op.norm.weight, .eps = op.norm.eps}, plan);
  }
  if (op.expert_mix) {
    product.y = allocate_terms(product_rows(op), op.y.cols, plan);
    product.accumulate = false;
  }
  const std::vector<Segment>& segments = segments_of(op.w);
  const size_t at_once = shape.gated ? 2 : 1;
  for (size_t first = 0; first < segments.size(); first += at_once) {
    std::vector<Segment> sides;
    for (size_t i = first; i < first + at_once; ++i)
      sides.push_back(segments[i].expert(op.expert_ids ? 0 : op.w.expert));
    const Matmul part = narrowed(product, segments[first].first_output, sides[0].matrix.rows);
    lower_part(part, sides, tile_tokens, groups ? &*groups : nullptr, plan);
  }
  if (op.expert_mix) lower_sum(mixed_rows(product.y, op), {}, false, plan);
}

}  // namespace bitmill::gpu::apple
