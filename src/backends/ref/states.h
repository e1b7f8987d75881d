// How a recurrent op moves through the slots of its states.
#pragma once

#include <functional>

#include "backends/ref/ref_ops.h"
#include "backends/ref/rows.h"

namespace bitmill::ref {

inline void for_each_token(const Batch& batch, const Tensor& states, Fault& fault,
                           const std::function<void(int64_t row, Row& state)>& advance) {
  const Tensor& slots = batch.state_slots;
  for (int64_t s = 0; s < slots.rows; ++s) {
    const int64_t first = int_at(batch.starts, 0, s);
    const int64_t end = int_at(batch.starts, 0, s + 1);
    if (!fault.check(first, end) || !fault.check(end - 1, batch.positions.cols) ||
        !fault.check(int_at(slots, s, 0), states.rows) || !fault.check(int_at(slots, s, 1), states.rows)) {
      continue;
    }
    Row state = int_at(batch.positions, 0, first) == 0 ? Row(states.cols) : load_row(states, int_at(slots, s, 0));
    for (int64_t row = first; row < end; ++row) {
      advance(row, state);
      // As if it were stored after each token, so that the results do not depend on where a prompt is cut.
      for (double& v : state) v = static_cast<float>(v);
      const int64_t slot = end - row < slots.cols ? int_at(slots, s, end - row) : -1;
      if (slot >= 0 && fault.check(slot, states.rows)) store_row(states, slot, state);
    }
  }
}

}  // namespace bitmill::ref
