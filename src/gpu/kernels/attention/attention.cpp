// Picks the kernels for an Attention op: one launch for a decode step, up to three for any other.
#include "gpu/kernels/attention/attention.h"

#include "gpu/kernels/apple/attention.h"
#include "gpu/kernels/common/math.h"
#include "gpu/kernels/lower.h"

namespace bitmill::gpu {
namespace {

Args arguments(const Attention& op) {
  const Batch& batch = op.batch;
  Args args;
  args.tensor("q", op.q).tensor("k", op.k).tensor("v", op.v).tensor("y", op.y).tensor("q_rotary", op.q_rotary);
  args.tensor("q_norm", op.q_norm.weight).real("q_norm_eps", op.q_norm.eps);
  args.tensor("k_norm", op.k_norm.weight).real("k_norm_eps", op.k_norm.eps);
  args.pointer("frequencies", op.rotation.frequencies.data).real("magnitude", op.rotation.magnitude);
  args.pointer("cache", op.cache.data).integer("pages", op.cache.pages).tensor("page_table", batch.page_table);
  args.integer("capacity", std::min(batch.page_table.cols * kPageTokens, kMostPositions));
  args.pointer("positions", batch.positions.data).integer("rows", batch.positions.cols);
  args.pointer("starts", batch.starts.data).integer("sequences", batch.page_table.rows);
  args.pointer("rotary_positions", (batch.rotary_positions ? batch.rotary_positions : batch.positions).data);
  args.pointer("rotary_axes", op.rotary_axes.data).integer("axes", batch.rotary_positions.rows);
  args.integer("axis_stride", batch.rotary_positions.stride);
  args.integer("single_rows", batch.single_rows).real("scale", op.scale * kLog2E);  // scores are in base 2
  Variant::add_arguments(op.variant, args);
  return args;
}

AttentionInputs inputs(const Attention& op) {
  const KvPage page(op.cache.layout);
  return {.page = page,
          .group = op.q ? static_cast<int>(op.q.cols / page.value_dim() / page.heads) : 0,
          .q = op.q,
          .k = op.k,
          .v = op.v,
          .q_norm = op.q_norm.weight,
          .k_norm = op.k_norm.weight,
          .q_rotary = op.q_rotary,
          .rotated_pairs = op.rotation ? static_cast<int>(op.rotation.frequencies.cols) : 0,
          .adjacent_pairs = op.rotation.adjacent,
          .has_axes = static_cast<bool>(op.rotary_axes)};
}

/// Packing takes whole warps, and a warp writes up to 128 columns of a head.
PackFormat fragments_for_next_op(const Attention& op, const Plan& plan) {
  return op.cache.layout.head_dim % 128 == 0 ? plain_fragments_for_next_op(op.y, plan) : PackFormat();
}

/// Flash attention does not split a context among blocks, so for the few rows that check guesses it would leave most
/// SMs idle. Such rows go to the decode kernel as if each were a sequence; they share their keys through L2.
bool goes_row_by_row(const Attention& op) {
  constexpr int64_t kMostRows = 64;
  constexpr int64_t kMostRowsEach = 16;
  const Batch& batch = op.batch;
  const int64_t longer = batch.page_table.rows - batch.single_rows;
  return !op.batch_invariant && op.variant.causal && !op.variant.relative_bias &&
         batch.positions.cols - batch.single_rows <= std::min(kMostRows, kMostRowsEach * longer);
}

}  // namespace

void lower(const Attention& op, Plan& plan) {
  if ((op.batch_invariant || op.variant.relative_bias) && op.batch.single_rows > 0) {
    // Flash attention meets the keys in the same tiles wherever a row stands; the decode kernel's split varies.
    Attention as_prompts = op;
    as_prompts.batch.single_rows = 0;
    return lower(as_prompts, plan);
  }
  const int64_t rows = op.batch.positions.cols;
  const int64_t single_rows = op.batch.single_rows;
  if (rows == 0) return;
  AttentionInputs in = inputs(op);
  Args args = arguments(op);
  const int64_t cache_bytes = op.cache.pages * in.page.bytes();
  const bool may_prefetch = !plan.was_written(op.cache.data, cache_bytes);
  if (op.k) plan.note_write(op.cache.data, cache_bytes);
  const Variant variant(op.variant);

  if (!op.q) return launch_attention_inputs(in, rows, args, plan);
  if (plan.target().is_apple()) return apple::lower_attention(op, in, std::move(args), plan);
  if (in.page.latent > 0 || variant.is_sparse()) {
    launch_attention_inputs(in, rows, args, plan);
    return launch_sliced_attention(op, {in.page, in.group, op.y, variant}, std::move(args), plan);
  }
  if (single_rows == rows)
    return launch_decode_attention({in, op.y, variant, may_prefetch, fragments_for_next_op(op, plan)}, rows, args,
                                   plan);

  if (goes_row_by_row(op)) {
    AttentionInputs stores = in;
    stores.q = stores.q_norm = in.k = in.v = in.k_norm = {};
    if (op.k) launch_attention_inputs(stores, rows, args, plan);
    return launch_decode_attention(
        {.in = in, .y = op.y, .variant = variant, .next = fragments_for_next_op(op, plan), .row_by_row = true}, rows,
        args.integer("single_rows", rows), plan);
  }

  // All stores come first, so that a sequence may read a shared prefix that another one fills in this step.
  launch_attention_inputs(in, rows, args, plan);
  in.k = in.v = in.k_norm = {};
  if (single_rows > 0) launch_decode_attention({in, op.y, variant}, single_rows, args, plan);
  const bool has_wgmma = plan.target().is_hopper() && flash_sm90_supports(in.page.head_dim);
  const auto launch_flash = has_wgmma ? launch_flash_sm90 : launch_flash_sm80;
  launch_flash({in.page, in.group, op.y, variant}, rows - single_rows, op.batch.page_table.rows - single_rows, args,
               plan);
}

}  // namespace bitmill::gpu
