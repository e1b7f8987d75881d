// The rules of the ops that take each row alone.
#include <bit>
#include <cmath>

#include "ops/checks/checks.h"

namespace bitmill::checks {
namespace {

constexpr int64_t kMaxExperts = 1024;
constexpr int64_t kMaxChosenExperts = 32;
constexpr int64_t kMaxExpertGroups = 32;
constexpr int64_t kMaxRepeatedCols = 1 << 30;
constexpr int64_t kMaxStreamCount = 16;

void check_groups(const Operands& in, const Route& op) {
  in.require(op.groups <= kMaxExpertGroups && std::has_single_bit<uint64_t>(op.groups) && op.groups > 0 &&
                 op.candidates() % op.groups == 0 && op.candidates() >= 2 * op.groups,
             "there are {} groups, and must be a power of two up to {} that cuts {} experts into twos or more",
             op.groups, kMaxExpertGroups, op.candidates());
  in.require(op.chosen_groups >= 1 && op.chosen_groups <= op.groups &&
                 op.chosen_groups * (op.candidates() / op.groups) >= op.chosen(),
             "{} of {} groups cannot give {} experts", op.chosen_groups, op.groups, op.chosen());
}

/// Returns the quotient: the number of streams for their width, or the reverse.
int64_t divide_streams(const Operands& in, const Tensor& all, int64_t by) {
  in.require(by > 0 && all.cols % by == 0, "{} columns are not whole streams, given {}", all.cols, by);
  return all.cols / by;
}

}  // namespace

void check(const GatherRows& op, Operands& in) {
  in.input("x", op.x, {floating});
  in.input("ids", op.ids, {i32, 1, kAny});
  in.output("y", op.y, {floating, op.ids.cols, op.x.cols});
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

}  // namespace bitmill::checks
