// How a recurrent op moves through the slots of its states.
#pragma once

#include <algorithm>

#include "backends/cpu/context.h"
#include "ops/batch.h"

namespace bitmill::cpu {

/// Calls `advance(first, end, state)` for the rows of sequence `s`, on the floats of its state that `shares` has. The
/// state moves from slot to slot, and in each runs up to the row after which that slot is to keep it.
template <class Advance>
void run_sequence(const Batch& batch, int64_t s, const Tensor& shares, Context& context, const Advance& advance) {
  const auto slot_in = [&](int64_t column) { return element<int32_t>(batch.state_slots, s, column); };
  int64_t row = element<int32_t>(batch.starts, 0, s);
  const int64_t end = element<int32_t>(batch.starts, 0, s + 1);
  if (!context.check(row, end) || !context.check(end - 1, batch.positions.cols) ||
      !context.check(slot_in(0), shares.rows) || !context.check(slot_in(1), shares.rows)) {
    return;
  }
  const float* earlier =
      element<int32_t>(batch.positions, 0, row) == 0 ? nullptr : &element<float>(shares, slot_in(0), 0);
  for (int64_t column = std::min(batch.state_slots.cols - 1, end - row); column > 0; --column) {
    if (slot_in(column) < 0 || !context.check(slot_in(column), shares.rows)) continue;
    float* state = &element<float>(shares, slot_in(column), 0);
    if (earlier == nullptr) {
      std::fill_n(state, shares.cols, 0.0F);
    } else if (earlier != state) {
      std::copy_n(earlier, shares.cols, state);
    }
    advance(row, end + 1 - column, state);
    row = end + 1 - column;
    earlier = state;
  }
}

}  // namespace bitmill::cpu
