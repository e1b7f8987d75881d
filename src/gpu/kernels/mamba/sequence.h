// A sequence's rows and the slots of its state, as a recurrent kernel sees them.
#pragma once

#include <functional>

#include "gpu/kernels/plan.h"
#include "gpu/lang/builder.h"
#include "ops/batch.h"

namespace bitmill::gpu {

class StatefulSequence {
 public:
  /// Sets the arguments that this class and `find_sequence` read.
  static void pass(const Batch& batch, const Tensor& states, Args& args);

  /// Reads only what may be read before the wait on the previous kernel.
  StatefulSequence(KernelBuilder& k, U32 sequence);

  /// Runs `body` if the rows and slots are in range. Otherwise it waits for the previous kernel, and faults.
  void if_valid(const KernelBuilder::Body& body) const;

  [[nodiscard]] U32 first_row() const { return first_row_; }
  [[nodiscard]] U32 end_row() const { return end_row_; }

  /// `count` zeros at the start of a sequence, or else what `load` gives from the state that it goes on from.
  [[nodiscard]] Vals<float> old_state(int count, const std::function<Vals<float>(Ptr<float>)>& load) const;
  /// Where the state after the last row goes.
  [[nodiscard]] Ptr<float> new_state() const { return state_in(to_); }
  /// Calls `store` if the batch wants the state after `row`, and that is not the last.
  void keep_state_after(U32 row, const std::function<void(Ptr<float>)>& store) const;

 private:
  [[nodiscard]] Ptr<float> state_in(U32 slot) const;

  KernelBuilder& k_;
  Ptr<uint32_t> slots_;
  U32 first_row_;
  U32 end_row_;
  U32 from_;
  U32 to_;
  Bool continues_;
};

/// Whether some sequence wants a state after a row other than its last.
inline bool keeps_earlier_states(const Batch& batch) { return batch.state_slots.cols > 2; }

}  // namespace bitmill::gpu
