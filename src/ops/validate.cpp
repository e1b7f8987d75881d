// The rules of ops.h, checked on the host before anything is launched.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <functional>
#include <span>

#include "ops/device.h"
#include "ops/operands.h"
#include "ops/ops.h"

namespace bitmill {
namespace {

using enum Operands::Type;
constexpr int64_t kAny = Operands::kAny;
constexpr int64_t kMaxExperts = 1024;
constexpr int64_t kMaxChosenExperts = 32;
constexpr int64_t kMaxExpertGroups = 32;
constexpr int64_t kMaxRepeatedCols = 1 << 30;
constexpr int64_t kMaxHeadDim = 512;
constexpr int64_t kMaxSparseHeadDim = 256;
constexpr int64_t kMaxStreamCount = 16;
constexpr int64_t kMaxKvHeads = 65535;
constexpr int64_t kMaxDeltaHeads = 4096;

void check_activation(const Operands& in, Activation activation) {
  in.require(activation >= Activation::none && activation <= Activation::softplus, "activation {} is unknown",
             static_cast<int>(activation));
}

void check_eps(const Operands& in, std::string_view name, float eps) {
  in.require(std::isfinite(eps) && eps >= 0, "the eps of {} is {}, and must not be negative", name, eps);
}

void check_rms(Operands& in, std::string_view name, const RmsScale& norm, int64_t width) {
  if (!norm) return;
  in.input(name, norm.weight, {f32, 1, width});
  check_eps(in, name, norm.eps);
}

void check_rotation(Operands& in, const Rotation& rotation, int64_t head_dim) {
  in.input("frequencies", rotation.frequencies, {f32, 1, kAny});
  in.require(2 * rotation.frequencies.cols <= head_dim, "frequencies has {} pairs, too many for heads of {}",
             rotation.frequencies.cols, head_dim);
}

/// Returns the rows of y.
int64_t check_experts(Operands& in, const Matmul& op) {
  in.input("expert_ids", op.expert_ids, {i32});
  const int64_t tokens = op.expert_ids.rows;
  const int64_t pairs = tokens * op.expert_ids.cols;
  in.optional_input("expert_mix", op.expert_mix, {f32, tokens, op.expert_ids.cols});
  in.require(op.x.rows == tokens || op.x.rows == pairs,
             "x has {} rows, and must have {} (one for each token) or {} (one for each of expert_ids)", op.x.rows,
             tokens, pairs);
  return op.expert_mix ? tokens : pairs;
}

void check(const Matmul& op, Operands& in) {
  const WeightShape& w = in.weights("w", op.w, !op.expert_ids);
  in.input("x", op.x, {floating, kAny, w.cols});
  check_rms(in, "norm", op.norm, w.cols);
  in.require(!w.gated || bool(op.bias) == bool(op.up_bias), "one bias cannot be used with gated weights");
  in.require(w.gated || (!op.up_bias && !op.clamp), "up_bias and clamp need gated weights");
  in.require(std::isfinite(op.clamp.limit) && op.clamp.limit >= 0 && std::isfinite(op.clamp.up_offset),
             "clamp has the limit {} and the offset {}", op.clamp.limit, op.clamp.up_offset);
  const Operands::Spec biases{f32, op.expert_ids ? w.experts : 1, w.outputs()};
  in.optional_input("bias", op.bias, biases);
  in.optional_input("up_bias", op.up_bias, biases);
  check_activation(in, op.activation);
  in.require(!op.expert_mix || op.expert_ids, "expert_mix needs expert_ids");
  const int64_t rows = op.expert_ids ? check_experts(in, op) : op.x.rows;
  in.require(!op.accumulate || op.y.dtype == DType::f32, "y is {}, and must be f32 to accumulate", name_of(op.y.dtype));
  in.output("y", op.y, {floating, rows, w.outputs()});
}

void check(const LowRank& op, Operands& in) {
  in.input("sums", op.sums, {f32});
  in.input("expansion", op.expansion, {f32, kAny, op.sums.cols});
  in.require(op.rank > 0 && op.rank % kRankStep == 0 && op.expansion.rows % op.rank == 0,
             "rank is {}, and must be a multiple of {} that divides the rows of expansion", op.rank, kRankStep);
  in.input("reduced", op.reduced, {f32, op.sums.rows});
  in.require(op.reduced.cols % op.expansion.rows == 0 && op.parts() <= kMaxLowRankParts,
             "reduced must have a column for each row of expansion in each of up to {} parts", kMaxLowRankParts);
  const auto ends = std::span(op.part_ends).first(op.parts());
  in.require(ends[0] > 0 && ends.back() == op.sums.cols &&
                 std::ranges::adjacent_find(ends, std::greater_equal()) == ends.end(),
             "part_ends must rise to the {} columns of sums", op.sums.cols);
  in.input("adapters", op.adapters, {i32, 1, op.sums.rows});
  check_activation(in, op.activation);
  in.require(!op.gated || op.sums.cols % 2 == 0, "sums has {} columns, which cannot be gate and up", op.sums.cols);
  const int64_t outputs = op.gated ? op.sums.cols / 2 : op.sums.cols;
  in.optional_input("bias", op.bias, {f32, 1, outputs});
  if (op.gated && op.bias) in.input("up_bias", op.up_bias, {f32, 1, outputs});
  in.output("y", op.y, {f32, op.sums.rows, outputs});
}

void check(const Embed& op, Operands& in) {
  const WeightShape& table = in.weights("table", op.table, true);
  in.require(table.parts == 1, "table has {} parts, and must have one", table.parts);
  in.optional_input("ids", op.ids, {i32, 1, kAny});
  in.require(!op.earlier || op.ids, "earlier needs ids");
  in.optional_input("earlier", op.earlier, {i32, 1, kAny});
  in.output("y", op.y, {floating, op.ids ? op.ids.cols : table.rows, table.cols});
}

void check(const GatherRows& op, Operands& in) {
  in.input("x", op.x, {floating});
  in.input("ids", op.ids, {i32, 1, kAny});
  in.output("y", op.y, {floating, op.ids.cols, op.x.cols});
}

/// Returns the rows that the op's table must have.
int64_t check_pairs(Operands& in, const Tensor& x, const Tensor& expert_ids) {
  in.input("x", x, {f32});
  in.optional_input("expert_ids", expert_ids, {i32});
  in.require(!expert_ids || x.rows == expert_ids.rows || x.rows == expert_ids.rows * expert_ids.cols,
             "x has {} rows, and must have one for each token or for each of expert_ids", x.rows);
  return expert_ids ? kAny : 1;
}

void check(const GatherColumns& op, Operands& in) {
  const int64_t experts = check_pairs(in, op.x, op.expert_ids);
  in.input("order", op.order, {i32, experts, op.x.cols});
  in.output("y", op.y, {f32, InputPairs(op.x, op.expert_ids).count, op.x.cols});
}

void check(const SumSquares& op, Operands& in) {
  const int64_t experts = check_pairs(in, op.x, op.expert_ids);
  in.output("sums", op.sums, {f32, experts, op.x.cols});
  in.output("counts", op.counts, {i32, 1, op.sums.rows});
}

void check(const Elementwise& op, Operands& in) {
  Operands(in).input("y", op.y, {floating});  // It gives the shape, so it is checked first.
  const auto spec = [&](const Tensor& t) { return Operands::Spec{floating, t.rows == 1 ? 1 : op.y.rows, op.y.cols}; };
  in.require(op.a_repeat == 1 || (op.a_repeat > 0 && op.a_repeat % 16 == 0 && op.y.cols % op.a_repeat == 0 &&
                                  op.y.cols <= kMaxRepeatedCols),
             "a_repeat is {}, and must be 1 or a multiple of 16 that divides the {} columns", op.a_repeat, op.y.cols);
  in.input("a", op.a, {floating, spec(op.a).rows, op.y.cols / op.a_repeat});
  in.optional_input("b", op.b, spec(op.b));
  in.optional_input("c", op.c, spec(op.c));
  check_activation(in, op.activation);
  in.require(op.lowest <= op.highest, "lowest is {}, and highest {}", op.lowest, op.highest);
  in.output("y", op.y, {floating}, {"a", "b", "c"});
}

void check(const Norm& op, Operands& in) {
  in.input("x", op.x, {floating});
  const Operands::Spec like_x{floating, op.x.rows, op.x.cols};
  const Operands::Spec vector{floating, 1, op.x.cols};
  in.optional_input("weight", op.weight, vector);
  in.optional_input("bias", op.bias, vector);
  in.optional_input("addend", op.addend, like_x);
  in.require(!op.addend_scale || op.addend, "addend_scale needs an addend");
  in.optional_input("addend_scale", op.addend_scale, vector);
  check_eps(in, "the norm", op.eps);
  if (op.sum) in.output("sum", op.sum, like_x, {"x", "addend"});
  in.output("y", op.y, like_x, {"x", "addend"});
}

void check(const Softmax& op, Operands& in) {
  in.input("x", op.x, {floating});
  in.output("y", op.y, {floating, op.x.rows, op.x.cols}, {"x"});
}

void check_groups(const Operands& in, const Route& op) {
  in.require(op.groups <= kMaxExpertGroups && std::has_single_bit<uint64_t>(op.groups) && op.groups > 0 &&
                 op.candidates() % op.groups == 0 && op.candidates() >= 2 * op.groups,
             "there are {} groups, and must be a power of two up to {} that cuts {} experts into twos or more",
             op.groups, kMaxExpertGroups, op.candidates());
  in.require(op.chosen_groups >= 1 && op.chosen_groups <= op.groups &&
                 op.chosen_groups * (op.candidates() / op.groups) >= op.chosen(),
             "{} of {} groups cannot give {} experts", op.chosen_groups, op.groups, op.chosen());
}

void check(const Route& op, Operands& in) {
  in.input("logits", op.logits, {f32});
  in.require(op.logits.cols <= kMaxExperts, "logits has {} experts, more than {}", op.logits.cols, kMaxExperts);
  if (op.scales) in.input("scales", op.scales, {f32, 1, op.candidates()});
  in.optional_input("choice_bias", op.choice_bias, {f32, 1, op.candidates()});
  in.require(op.sigmoid || !op.ranks_by_score(), "choice_bias and groups need sigmoid");
  in.require(std::isfinite(op.scale), "scale is {}", op.scale);
  check_eps(in, "the weights' sum", op.epsilon);
  in.require(op.sigmoid || op.epsilon == 0, "epsilon needs sigmoid");
  in.output("ids", op.ids, {i32, op.logits.rows, kAny});
  in.require(op.ids.cols <= kMaxChosenExperts, "ids asks for {} experts, more than {}", op.ids.cols, kMaxChosenExperts);
  in.require(op.chosen() <= op.candidates(), "ids asks for {} experts of only {}", op.chosen(), op.candidates());
  if (op.groups != 1) check_groups(in, op);
  in.require(op.chosen() > 0, "ids has room for the shared expert alone");
  in.output("mix", op.mix, {f32, op.ids.rows, op.ids.cols});
}

void check(const Rope& op, Operands& in) {
  in.input("x", op.x, {floating});
  in.require(op.head_dim > 0 && op.x.cols % op.head_dim == 0, "x has {} columns, which are not whole heads of {}",
             op.x.cols, op.head_dim);
  in.input("positions", op.positions, {i32, 1, op.x.rows});
  check_rotation(in, op.rotation, op.head_dim);
  in.output("y", op.y, {floating, op.x.rows, op.x.cols}, {"x"});
}

void check_batch(Operands& in, const Batch& batch, int64_t rows, int64_t sequences) {
  in.input("positions", batch.positions, {i32, 1, rows});
  in.optional_input("rotary_positions", batch.rotary_positions, {i32, kAny, rows});
  in.input("starts", batch.starts, {i32, 1, sequences + 1});
  in.require(sequences <= rows, "the batch has {} sequences, more than the {} rows", sequences, rows);
  in.require(
      batch.single_rows >= 0 && batch.single_rows <= sequences && (batch.single_rows < sequences || sequences == rows),
      "single_rows is {}, with {} rows in {} sequences", batch.single_rows, rows, sequences);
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

void check(const Attention& op, Operands& in) {
  validate(op.cache.layout);
  in.memory("cache", op.cache.data, 16);
  in.require(op.cache.pages > 0, "cache has {} pages", op.cache.pages);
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

void check(const HeadMatmul& op, Operands& in) {
  const WeightShape& w = in.weights("w", op.w, false);
  in.require(w.parts == 1, "w has {} parts, and must have one", w.parts);
  in.input("x", op.x, {floating, kAny, w.cols});
  in.require(op.x.rows % w.experts == 0, "x has {} rows, which are not whole tokens of {} heads", op.x.rows, w.experts);
  in.output("y", op.y, {floating, op.x.rows, w.rows});
}

void check(const ChooseBlocks& op, Operands& in) {
  validate(op.cache.layout);
  const int64_t dim = op.cache.layout.head_dim;
  in.require(op.cache.layout.latent == dim && dim <= kMaxIndexDim, "cache must be all latent, of at most {} elements",
             kMaxIndexDim);
  in.memory("cache", op.cache.data, 16);
  in.require(op.cache.pages > 0, "cache has {} pages", op.cache.pages);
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

/// Returns the quotient: the number of streams for their width, or the reverse.
int64_t divide_streams(const Operands& in, const Tensor& all, int64_t by) {
  in.require(by > 0 && all.cols % by == 0, "{} columns are not whole streams, given {}", all.cols, by);
  return all.cols / by;
}

void check(const NormStreams& op, Operands& in) {
  in.input("x", op.x, {f32});
  divide_streams(in, op.x, op.streams);
  in.require(static_cast<bool>(op.norm), "norm is missing");
  check_rms(in, "norm", op.norm, op.x.cols);
  in.output("y", op.y, {f32, op.x.rows, op.x.cols}, {"x"});
}

void check(const MixStreams& op, Operands& in) {
  in.input("x", op.x, {f32});
  in.input("gates", op.gates, {f32, op.x.rows, op.x.cols});
  in.output("y", op.y, {f32, op.x.rows, kAny});
  in.require(divide_streams(in, op.x, op.y.cols) <= kMaxStreamCount, "x has more than {} streams", kMaxStreamCount);
}

void check(const WriteStreams& op, Operands& in) {
  in.input("x", op.x, {f32});
  in.input("gates", op.gates, {f32, op.x.rows, kAny});
  in.output("y", op.y, {f32, op.x.rows, op.gates.cols * op.x.cols});
}

void check(const MatchStreams& op, Operands& in) {
  in.input("a", op.a, {f32});
  in.input("b", op.b, {f32, op.a.rows, op.a.cols});
  in.output("y", op.y, {f32, op.a.rows, kAny});
  divide_streams(in, op.a, op.y.cols);
}

void check(const DeltaNet& op, Operands& in) {
  const DeltaShape& s = op.shape;
  validate(s);
  in.input("qkv", op.qkv, {f32, kAny, s.channels()});
  const int64_t rows = op.qkv.rows;
  in.input("gate", op.gate, {f32, rows, s.heads * s.value_dim});
  in.input("strength", op.strength, {f32, rows, s.heads});
  in.input("decay", op.decay, {f32, rows, s.heads});
  in.input("filter", op.filter, {f32, s.channels(), s.taps});
  in.input("decay_rate", op.decay_rate, {f32, 1, s.heads});
  in.input("decay_bias", op.decay_bias, {f32, 1, s.heads});
  in.require(static_cast<bool>(op.norm), "norm is missing");
  check_rms(in, "norm", op.norm, s.value_dim);
  check_activation(in, op.gate_activation);
  in.input("state_slots", op.batch.state_slots, {i32});
  in.require(op.batch.state_slots.cols >= 2, "state_slots has one column, and must have at least two");
  check_batch(in, op.batch, rows, op.batch.state_slots.rows);
  in.output("states", op.states, {f32, kAny, s.state_floats()});
  in.output("y", op.y, {f32, rows, op.gate.cols});
  in.memory("filter", op.filter.data, 16);
  in.memory("norm", op.norm.weight.data, 16);
  in.memory("states", op.states.data, 16);
  in.require(op.filter.stride == s.taps && op.states.stride % 4 == 0, "filter or states has a gap that is not allowed");
}

void check_states(Operands& in, const Tensor& states, int64_t floats, const Batch& batch, int64_t rows) {
  in.input("state_slots", batch.state_slots, {i32});
  in.require(batch.state_slots.cols >= 2, "state_slots has one column, and must have two or more");
  check_batch(in, batch, rows, batch.state_slots.rows);
  in.output("states", states, {f32, kAny, floats});
  in.memory("states", states.data, 16);
  in.require(states.stride % 4 == 0, "the rows of states do not start on 16 bytes");
}

void check(const ShortConv& op, Operands& in) {
  in.input("x", op.x, {f32});
  in.require(op.x.cols % 4 == 0, "x has {} columns, and must have a multiple of 4", op.x.cols);
  const Operands::Spec like_x{f32, op.x.rows, op.x.cols};
  in.optional_input("input_gate", op.input_gate, like_x);
  in.optional_input("output_gate", op.output_gate, like_x);
  in.input("filter", op.filter, {f32, kAny, op.x.cols});
  in.require(op.filter.rows >= 2 && op.filter.rows <= kMaxConvTaps, "filter has {} taps, and must have 2 to {}",
             op.filter.rows, kMaxConvTaps);
  in.memory("filter", op.filter.data, 16);
  in.require(op.filter.stride == op.filter.cols, "filter has gaps");
  in.optional_input("bias", op.bias, {f32, 1, op.x.cols});
  if (op.bias) in.memory("bias", op.bias.data, 16);
  check_activation(in, op.activation);
  check_states(in, op.states, (op.filter.rows - 1) * op.x.cols, op.batch, op.x.rows);
  in.output("y", op.y, like_x);
}

void check(const Mamba2& op, Operands& in) {
  const MambaShape& s = op.shape;
  in.require(s.groups > 0 && s.heads > 0 && s.heads <= kMaxDeltaHeads && s.heads % s.groups == 0,
             "there are {} heads, and must be a multiple of the {} groups up to {}", s.heads, s.groups, kMaxDeltaHeads);
  in.require(s.head_dim > 0 && s.head_dim % 16 == 0 && s.head_dim <= kMaxMambaGroupWidth / (s.heads / s.groups),
             "head_dim is {}, and must be a multiple of 16 that makes a group at most {} wide", s.head_dim,
             kMaxMambaGroupWidth);
  in.require(s.state_dim > 0 && s.state_dim % 16 == 0 && s.state_dim <= kMaxMambaStateDim,
             "state_dim is {}, and must be a multiple of 16 up to {}", s.state_dim, kMaxMambaStateDim);
  in.input("xbc", op.xbc, {f32, kAny, s.channels()});
  const int64_t rows = op.xbc.rows;
  in.input("gate", op.gate, {f32, rows, s.width()});
  in.input("step", op.step, {f32, rows, s.heads});
  in.input("decay_rate", op.decay_rate, {f32, 1, s.heads});
  in.input("step_bias", op.step_bias, {f32, 1, s.heads});
  in.input("skip", op.skip, {f32, 1, s.heads});
  in.require(static_cast<bool>(op.norm), "norm is missing");
  check_rms(in, "norm", op.norm, s.width());
  in.memory("norm", op.norm.weight.data, 16);
  check_states(in, op.states, s.state_floats(), op.batch, rows);
  in.output("y", op.y, {f32, rows, s.width()});
}

void check(const Sample& op, Operands& in) {
  in.input("logits", op.logits, {floating});
  in.optional_input("settings", op.settings, {i32, op.logits.rows, kSampleSettingsWords});
  in.optional_input("mask", op.mask, {i32, op.logits.rows, mask_words(op.logits.cols)});
  in.output("tokens", op.tokens, {i32, 1, op.logits.rows});
  if (op.not_finite) in.output("not_finite", op.not_finite, {i32, 1, op.logits.rows});
}

void check(const Accept& op, Operands& in) {
  in.input("draws", op.draws, {i32});
  in.input("guesses", op.guesses, {i32, op.draws.cols, op.draws.rows});
  in.optional_input("ends", op.ends, {i32, op.draws.rows, kAny});
  in.optional_input("assumed", op.assumed, {i32, 1, op.draws.rows});
  in.output("accepted", op.accepted, {i32, 1, op.draws.rows});
}

void check(const Patch& op, Operands& in) {
  in.input("patches", op.patches, {i32});
  in.require(op.patches.cols > 2, "patches has {} columns, and so no values", op.patches.cols);
  in.input("choices", op.choices, {i32, 1, kAny});
  in.output("words", op.words, {i32, 1, kAny});
}

void check(const ChangeLogits& op, Operands& in) {
  in.input("starts", op.starts, {i32, 1, op.logits.rows + 1});
  in.input("changes", op.changes, {i32, kAny, kLogitChangeWords});
  in.output("logits", op.logits, {f32});
}

void check(const Logprobs& op, Operands& in) {
  in.input("logits", op.logits, {f32});
  in.input("tokens", op.tokens, {i32, 1, op.logits.rows});
  const int64_t top = op.top ? op.top.cols : 0;
  in.require(top <= op.logits.cols, "top has {} columns, more than the {} logits", top, op.logits.cols);
  in.output("logprobs", op.logprobs, {f32, op.logits.rows, 1 + top});
  if (op.top) in.output("top", op.top, {i32, op.logits.rows, top});
}

}  // namespace

void validate(const KvLayout& layout) {
  constexpr auto kInvalid = ErrorKind::invalid_argument;
  if (layout.heads < 1 || layout.heads > kMaxKvHeads) {
    fail(kInvalid, "attention: there are {} KV heads, and must be 1 to {}", layout.heads, kMaxKvHeads);
  }
  if (layout.latent != 0) {
    const int64_t rest = layout.head_dim - layout.latent;
    const bool fits = layout.latent > 0 && layout.latent % 32 == 0 && layout.latent <= kMaxHeadDim;
    if (fits && (rest == 0 || rest == 32 || rest == 64) && layout.heads == 1 && layout.type == KvType::f16) return;
    fail(kInvalid,
         "attention: a latent cache must be one head in f16, of a multiple of 32 up to {} and then 0, 32 or 64 more",
         kMaxHeadDim);
  }
  if (layout.head_dim < 1 || layout.head_dim % 16 != 0 || layout.head_dim > kMaxHeadDim) {
    fail(kInvalid, "attention: head_dim is {}, and must be a multiple of 16 up to {}", layout.head_dim, kMaxHeadDim);
  }
}

void validate(const DeltaShape& s) {
  constexpr auto kInvalid = ErrorKind::invalid_argument;
  if (s.key_heads < 1 || s.heads < 1 || s.heads > kMaxDeltaHeads || s.heads % s.key_heads != 0) {
    fail(kInvalid, "delta_net: there are {} value heads, and must be a multiple of the {} key heads up to {}", s.heads,
         s.key_heads, kMaxDeltaHeads);
  }
  for (const int64_t dim : {s.key_dim, s.value_dim}) {
    if (dim < 1 || dim % 16 != 0 || dim > kMaxDeltaDim) {
      fail(kInvalid, "delta_net: a head has {} elements, and must have a multiple of 16 up to {}", dim, kMaxDeltaDim);
    }
  }
  if (s.taps < 2 || s.taps > 8) fail(kInvalid, "delta_net: the convolution has {} taps, and must have 2 to 8", s.taps);
}

static void declare(const Op& op, const Device& device, Addresses addresses, OperandList* list) {
  constexpr std::array kNames{
      "matmul",       "embed",       "low_rank",      "gather_rows",   "gather_columns", "sum_squares", "elementwise",
      "norm",         "softmax",     "route",         "rope",          "attention",      "head_matmul", "choose_blocks",
      "norm_streams", "mix_streams", "write_streams", "match_streams", "delta_net",      "short_conv",  "mamba2",
      "sample",       "accept",      "patch",         "change_logits", "logprobs"};
  static_assert(kNames.size() == std::variant_size_v<Op::variant>);
  if (list != nullptr) list->op = kNames[op.index()];
  Operands in(kNames[op.index()], device, addresses, list);
  std::visit([&](const auto& one) { check(one, in); }, op);
}

OperandList operands_of(Op& op, const Device& device) {
  OperandList list;
  declare(op, device, Addresses::trusted, &list);
  for (const OperandList::View& view : list.tensors) std::erase(list.caches, &view.tensor->data);  // for alignment
  const auto require_own = [&](const void* field) {
    if (!std::less()(field, static_cast<const void*>(&op)) && std::less()(field, static_cast<const void*>(&op + 1)))
      return;
    fail(ErrorKind::unsupported, "{} can run only on a model that lies whole on one device", list.op);
  };
  for (const OperandList::View& view : list.tensors) require_own(view.tensor);
  std::ranges::for_each(list.weights, require_own);
  std::ranges::for_each(list.caches, require_own);
  return list;
}

void validate(const Op& op, const Device& device, Addresses addresses) { declare(op, device, addresses, nullptr); }

void validate(const Op& op, const Device& device) { validate(op, device, Addresses::checked); }

}  // namespace bitmill
