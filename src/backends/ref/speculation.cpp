// Counting right guesses, and choosing words by that count.
#include "backends/ref/ref_ops.h"
#include "backends/ref/rows.h"

namespace bitmill::ref {

void execute(const Accept& op) {
  for (int64_t s = 0; s < op.draws.rows; ++s) {
    int32_t count = 0;
    for (; count < op.draws.cols; ++count) {
      const int32_t guess = int_at(op.guesses, count, s);
      bool is_right = op.assumed ? count < int_at(op.assumed, 0, s) : guess == int_at(op.draws, s, count);
      for (int64_t i = 0; op.ends && i < op.ends.cols; ++i) is_right = is_right && guess != int_at(op.ends, s, i);
      if (!is_right) break;
    }
    int_at(op.accepted, 0, s) = count;
  }
}

void execute(const Patch& op, Fault& fault) {
  for (int64_t row = 0; row < op.patches.rows; ++row) {
    const int32_t target = int_at(op.patches, row, 0);
    const int32_t selector = int_at(op.patches, row, 1);
    if (!fault.check(target, op.words.cols) || !fault.check(selector, op.choices.cols)) continue;
    const int32_t choice = int_at(op.choices, 0, selector);
    if (fault.check(choice, op.patches.cols - 2)) int_at(op.words, 0, target) = int_at(op.patches, row, 2 + choice);
  }
}

}  // namespace bitmill::ref
