// The rules of the ops that draw tokens and check guesses.
#include "ops/checks/checks.h"

namespace bitmill::checks {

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

}  // namespace bitmill::checks
