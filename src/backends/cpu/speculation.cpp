// Counting right guesses, and choosing words by that count.
#include <algorithm>
#include <span>

#include "backends/cpu/cpu_ops.h"

namespace bitmill::cpu {

void execute(const Accept& op, Context& /*context*/) {
  for (int64_t s = 0; s < op.draws.rows; ++s) {
    const auto ends = op.ends ? std::span(&element<int32_t>(op.ends, s, 0), op.ends.cols) : std::span<int32_t>();
    const auto is_right = [&](int64_t i) {
      const int32_t guess = element<int32_t>(op.guesses, i, s);
      if (std::ranges::count(ends, guess) > 0) return false;
      return op.assumed ? i < element<int32_t>(op.assumed, 0, s) : guess == element<int32_t>(op.draws, s, i);
    };
    int32_t count = 0;
    while (count < op.draws.cols && is_right(count)) ++count;
    element<int32_t>(op.accepted, 0, s) = count;
  }
}

void execute(const Patch& op, Context& context) {
  for (int64_t row = 0; row < op.patches.rows; ++row) {
    const int32_t* patch = &element<int32_t>(op.patches, row, 0);
    if (!context.check(patch[0], op.words.cols) || !context.check(patch[1], op.choices.cols)) continue;
    const int32_t choice = element<int32_t>(op.choices, 0, patch[1]);
    if (context.check(choice, op.patches.cols - 2)) element<int32_t>(op.words, 0, patch[0]) = patch[2 + choice];
  }
}

}  // namespace bitmill::cpu
