// The rules of the ops that have weights.
#include <algorithm>
#include <cmath>
#include <functional>
#include <span>

#include "ops/checks/checks.h"

namespace bitmill::checks {
namespace {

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

/// Returns the rows that the op's table must have.
int64_t check_pairs(Operands& in, const Tensor& x, const Tensor& expert_ids) {
  in.input("x", x, {f32});
  in.optional_input("expert_ids", expert_ids, {i32});
  in.require(!expert_ids || x.rows == expert_ids.rows || x.rows == expert_ids.rows * expert_ids.cols,
             "x has {} rows, and must have one for each token or for each of expert_ids", x.rows);
  return expert_ids ? kAny : 1;
}

}  // namespace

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

void check(const HeadMatmul& op, Operands& in) {
  const WeightShape& w = in.weights("w", op.w, false);
  in.require(w.parts == 1, "w has {} parts, and must have one", w.parts);
  in.input("x", op.x, {floating, kAny, w.cols});
  in.require(op.x.rows % w.experts == 0, "x has {} rows, which are not whole tokens of {} heads", op.x.rows, w.experts);
  in.output("y", op.y, {floating, op.x.rows, w.rows});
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

}  // namespace bitmill::checks
