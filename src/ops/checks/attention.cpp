// The rules of attention, and of the choice of its keys.
#include <bit>
#include <cmath>

#include "ops/checks/checks.h"

namespace bitmill::checks {
namespace {

constexpr int64_t kMaxHeadDim = 512;
constexpr int64_t kMaxSparseHeadDim = 256;
constexpr int64_t kMaxKvHeads = 65535;

void check_cache(const Operands& in, const KvCache& cache) {
  validate(cache.layout);
  in.memory("cache", cache.data, 16);
  in.require(cache.pages > 0, "cache has {} pages", cache.pages);
}

void check_variant(Operands& in, const AttentionVariant& v, int64_t heads) {
  in.require(v.window >= 0, "window is {}, and must not be negative", v.window);
  in.require(std::isfinite(v.soft_cap) && v.soft_cap >= 0, "soft_cap is {}, and must not be negative", v.soft_cap);
  if (heads > 0) in.optional_input("sinks", v.sinks, {f32, 1, heads});
  in.require(!v.two_sided || (v.window > 0 && !v.causal), "two_sided needs a window, and cannot be causal");
  if (heads == 0 || !v.relative_bias) return;
  in.input("relative_bias", v.relative_bias, {f32, heads, kAny});
  in.require(v.relative_bias.cols % 2 == 1 && v.relative_bias.cols < (1 << 24),
             "relative_bias has {} columns, and must have an odd number below 2^24", v.relative_bias.cols);
}

void check_block_size(const Operands& in, const KeyBlocks& blocks) {
  in.require(blocks.size > 0 && blocks.size <= kPageTokens && std::has_single_bit(static_cast<uint64_t>(blocks.size)),
             "blocks have {} keys, and must have a power of two up to {}", blocks.size, kPageTokens);
}

}  // namespace

void check(const Attention& op, Operands& in) {
  check_cache(in, op.cache);
  const int64_t latent = op.cache.layout.latent;
  const int64_t head_dim = op.cache.layout.value_dim();
  const int64_t kv_width = op.cache.layout.heads * head_dim;
  const int64_t rotary_dim = op.cache.layout.head_dim - head_dim;
  const bool attends = op.q || op.y;
  const bool stores = op.k || op.v;
  in.require(attends || stores, "q and k are both missing");
  if (attends) {
    in.input("q", op.q, {floating});
    in.require(op.q.cols % kv_width == 0, "q has {} columns, which are not whole groups for {} KV heads of {}",
               op.q.cols, op.cache.layout.heads, head_dim);
  }
  if (stores) {
    in.input("k", op.k, {floating, attends ? op.q.rows : kAny, kv_width + rotary_dim});
    if (latent == 0) in.input("v", op.v, {floating, op.k.rows, kv_width});
  }
  if (latent > 0) {
    in.require(!op.v && !op.q_norm && !op.variant.blocks && !op.rotary_axes,
               "a latent cache takes no v, q_norm, blocks or rotary_axes");
    in.require(op.rotation && 2 * op.rotation.frequencies.cols == rotary_dim,
               "the rotation must turn all {} elements after the latent", rotary_dim);
    if (attends) in.input("q_rotary", op.q_rotary, {floating, op.q.rows * (op.q.cols / latent), rotary_dim});
  }
  in.require(latent > 0 || !op.q_rotary, "q_rotary needs a latent cache");
  if (const AttentionVariant& v = op.variant; attends && v.blocks) {
    check_block_size(in, v.blocks);
    in.input("blocks", v.blocks.chosen, {i32, op.q.rows, kAny});
    in.require(v.causal && v.window == 0 && !v.relative_bias && head_dim <= kMaxSparseHeadDim,
               "blocks need causal attention with no window or bias, and heads of at most {}", kMaxSparseHeadDim);
  }
  in.input("page_table", op.batch.page_table, {i32});
  check_batch(in, op.batch, attends ? op.q.rows : op.k.rows, op.batch.page_table.rows);
  check_rms(in, "q_norm", op.q_norm, head_dim);
  check_rms(in, "k_norm", op.k_norm, head_dim);
  if (op.rotation) check_rotation(in, op.rotation, op.cache.layout.head_dim);
  in.require(!op.rotary_axes || (op.rotation && op.batch.rotary_positions),
             "rotary_axes need a rotation and rotary_positions");
  in.optional_input("rotary_axes", op.rotary_axes, {i32, 1, op.rotation.frequencies.cols});
  in.require(std::isfinite(op.scale), "scale is {}", op.scale);
  check_variant(in, op.variant, op.q.cols / head_dim);
  if (attends) in.output("y", op.y, {floating, op.q.rows, op.q.cols});
}

void check(const ChooseBlocks& op, Operands& in) {
  check_cache(in, op.cache);
  const int64_t dim = op.cache.layout.head_dim;
  in.require(op.cache.layout.latent == dim && dim <= kMaxIndexDim, "cache must be all latent, of at most {} elements",
             kMaxIndexDim);
  in.input("q", op.q, {floating});
  in.require(op.q.cols % dim == 0 && op.q.cols / dim <= kMaxIndexHeads,
             "q has {} columns, and must have up to {} heads of {}", op.q.cols, kMaxIndexHeads, dim);
  in.input("k", op.k, {floating, op.q.rows, dim});
  in.input("page_table", op.batch.page_table, {i32});
  check_batch(in, op.batch, op.q.rows, op.batch.page_table.rows);
  in.require(!op.batch.rotary_positions, "rotary_positions are not supported");
  in.require(op.q_norm && op.k_norm, "a norm is missing");
  check_rms(in, "q_norm", op.q_norm, dim);
  check_rms(in, "k_norm", op.k_norm, dim);
  check_rotation(in, op.rotation, dim);
  check_block_size(in, op.blocks);
  in.output("blocks", op.blocks.chosen, {i32, op.q.rows, kAny});
}

}  // namespace bitmill::checks

namespace bitmill {

void validate(const KvLayout& layout) {
  constexpr auto kInvalid = ErrorKind::invalid_argument;
  if (layout.heads < 1 || layout.heads > checks::kMaxKvHeads) {
    fail(kInvalid, "attention: there are {} KV heads, and must be 1 to {}", layout.heads, checks::kMaxKvHeads);
  }
  if (layout.latent != 0) {
    const int64_t rest = layout.head_dim - layout.latent;
    const bool fits = layout.latent > 0 && layout.latent % 32 == 0 && layout.latent <= checks::kMaxHeadDim;
    if (fits && (rest == 0 || rest == 32 || rest == 64) && layout.heads == 1 && layout.type == KvType::f16) return;
    fail(kInvalid,
         "attention: a latent cache must be one head in f16, of a multiple of 32 up to {} and then 0, 32 or 64 more",
         checks::kMaxHeadDim);
  }
  if (layout.head_dim < 1 || layout.head_dim % 16 != 0 || layout.head_dim > checks::kMaxHeadDim) {
    fail(kInvalid, "attention: head_dim is {}, and must be a multiple of 16 up to {}", layout.head_dim,
         checks::kMaxHeadDim);
  }
}

}  // namespace bitmill
