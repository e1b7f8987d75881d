#include "gpu/kernels/mamba/sequence.h"

#include "gpu/kernels/common/math.h"

namespace bitmill::gpu {

void StatefulSequence::pass(const Batch& batch, const Tensor& states, Args& args) {
  args.tensor("states", states).integer("state_count", states.rows);
  args.tensor("slots", batch.state_slots).integer("slot_columns", batch.state_slots.cols);
  args.tensor("positions", batch.positions).tensor("starts", batch.starts).integer("rows", batch.positions.cols);
  args.integer("sequences", batch.state_slots.rows).integer("single_rows", batch.single_rows);
}

StatefulSequence::StatefulSequence(KernelBuilder& k, U32 sequence)
    : k_(k),
      slots_(k.constant<uint32_t>("slots") + sequence * k.scalar<uint32_t>("slots_stride")),
      first_row_((k.constant<uint32_t>("starts") + sequence).load()),
      end_row_((k.constant<uint32_t>("starts") + sequence + 1).load()),
      from_(slots_.load()),
      to_((slots_ + 1).load()),
      continues_((k.constant<uint32_t>("positions") + min(first_row_, k.scalar<uint32_t>("rows") - 1)).load() != 0) {}

void StatefulSequence::if_valid(const KernelBuilder::Body& body) const {
  const Bool has_rows = (first_row_ < end_row_) & (end_row_ <= k_.scalar<uint32_t>("rows"));
  k_.when(has_rows & (max(from_, to_) < k_.scalar<uint32_t>("state_count")), body, [&] {
    k_.await_previous_kernel();
    report_fault(k_);
  });
}

Vals<float> StatefulSequence::old_state(int count, const std::function<Vals<float>(Ptr<float>)>& load) const {
  return k_.values_if<float>(continues_, count, [&] { return load(state_in(from_)); });
}

void StatefulSequence::keep_state_after(U32 row, const std::function<void(Ptr<float>)>& store) const {
  const U32 column = end_row_ - row;
  k_.when((column > 1) & (column < k_.scalar<uint32_t>("slot_columns")), [&] {
    const U32 slot = (slots_ + column).load();
    k_.when(
        slot < k_.scalar<uint32_t>("state_count"), [&] { store(state_in(slot)); },
        [&] { k_.when(bitcast<int32_t>(slot) >= 0, [&] { report_fault(k_); }); });
  });
}

Ptr<float> StatefulSequence::state_in(U32 slot) const {
  return k_.global<float>("states") + mul_wide(slot, k_.scalar<uint32_t>("states_stride"));
}

}  // namespace bitmill::gpu
