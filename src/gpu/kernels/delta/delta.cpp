#include "gpu/kernels/delta/delta.h"

#include "gpu/kernels/lower.h"
#include "gpu/kernels/mamba/sequence.h"

namespace bitmill::gpu {
namespace {

constexpr int64_t kFewestChunkedRows = 16;

}  // namespace

DeltaHead::DeltaHead(KernelBuilder& k, const DeltaProblem& problem, U32 sequence, U32 head)
    : k_(k), p_(problem), head_(head), first_slot_(sequence * k.scalar<uint32_t>("slots_stride")) {
  const U32 rows = k.scalar<uint32_t>("rows");
  first_row_ = (k.constant<uint32_t>("starts") + sequence).load();
  end_row_ = (k.constant<uint32_t>("starts") + sequence + 1).load();
  const Ptr<uint32_t> slots = k.constant<uint32_t>("slots") + first_slot_;
  const U32 from = slots.load();
  const U32 to = (slots + 1).load();
  continues_ = (k.constant<uint32_t>("positions") + min(first_row_, rows - 1)).load() != 0;
  valid_ = (first_row_ < end_row_) & (end_row_ <= rows) & (max(from, to) < k.scalar<uint32_t>("state_count"));
  old_state_ = state(from);
  new_state_ = state(to);
  decay_rate_ = (k.constant<float>("decay_rate") + head).load() * kLog2E;
  decay_bias_ = (k.constant<float>("decay_bias") + head).load();
}

Ptr<float> DeltaHead::state(U32 slot) const {
  return k_.global<float>("states") + mul_wide(slot, k_.scalar<uint32_t>("states_stride")) + head_ * p_.state_floats();
}

U32 DeltaHead::slot_after(U32 row) const {
  const U32 last = k_.scalar<uint32_t>("slot_columns") - 1;
  const U32 slot = (k_.constant<uint32_t>("slots") + (first_slot_ + min(end_row_ - row, last))).load();
  return select(end_row_ - row <= last, slot, U32(UINT32_MAX));
}

void DeltaHead::in_slot(U32 slot, const std::function<void(Ptr<float>)>& body) const {
  k_.when(
      slot < k_.scalar<uint32_t>("state_count"), [&] { body(state(slot)); },
      [&] { k_.when(slot <= INT32_MAX, [&] { report_fault(k_); }); });
}

void DeltaHead::if_valid(const KernelBuilder::Body& body) const {
  k_.when(valid_, body, [&] {
    k_.await_previous_kernel();
    report_fault(k_);
  });
}

U32 DeltaHead::column(U32 channel) const {
  const U32 key_head = p_.keys_tiled ? head_ % p_.key_heads : head_ / (p_.heads / p_.key_heads);
  const int keys = p_.key_heads * p_.key_dim;
  const U32 in_keys = key_head * p_.key_dim + select(channel < p_.key_dim, U32(0), U32(keys - p_.key_dim));
  return channel + select(channel < 2 * p_.key_dim, in_keys, head_ * p_.value_dim + 2 * (keys - p_.key_dim));
}

Vals<float> DeltaHead::filter(U32 channel) const {
  return (k_.constant<float>("filter") + column(channel) * p_.taps).load(p_.taps);
}

Vals<float> DeltaHead::input(U32 row, U32 channel, int count) const {
  return (TensorRef(k_, "qkv", p_.qkv).row(row) + column(channel)).load(count);
}

Vals<float> DeltaHead::input_or_history(U32 index, U32 channel, int count) const {
  const Vars<float> values = k_.variables<float>(count);
  k_.when(
      index >= p_.taps - 1,
      [&] { assign(values, input(min(first_row_ + index - (p_.taps - 1), end_row_ - 1), channel, count)); },
      [&] { assign(values, old_state(history_offset(index, channel), {0}, count)); });
  return read(values);
}

Vals<float> DeltaHead::old_state(U32 base, const std::vector<int>& offsets, int count) const {
  return k_.values_if<float>(continues_, static_cast<int>(offsets.size()) * count, [&] {
    Vals<float> values;
    for (const int offset : offsets) {
      for (const F32& v : (old_state_ + base + offset).load(count)) values.push_back(v);
    }
    return values;
  });
}

U32 DeltaHead::history_offset(U32 row, U32 channel) const {
  return row * p_.channels() + channel + p_.key_dim * p_.value_dim;
}

std::array<F32, 2> DeltaHead::load_gates(U32 row) const {
  const auto load = [&](const std::string& name) {
    return (k_.global<float>(name) + mul_wide(row, k_.scalar<uint32_t>(name + "_stride")) + head_).load();
  };
  return {load("strength"), load("decay")};
}

// The floor keeps sums of these precise, and is as good as zero.
F32 DeltaHead::log_decay(F32 raw) const {
  return max(decay_rate_ * activate(Activation::softplus, raw + decay_bias_), -64.0F);
}

TensorRef DeltaHead::gate(U32 row) const { return TensorRef(k_, "gate", p_.gate).row(row) + head_ * p_.value_dim; }

TensorRef DeltaHead::y(U32 row) const { return TensorRef(k_, "y", p_.y).row(row) + head_ * p_.value_dim; }

// q's own factor of 1 / sqrt(key_dim) matters only beside eps.
F32 DeltaHead::output_factor(F32 squares) const {
  return rsqrt(
      fma(squares, 1 / static_cast<float>(p_.value_dim), k_.scalar<float>("eps") * static_cast<float>(p_.key_dim)));
}

F32 convolve(const Vals<float>& filter, const Vals<float>& inputs) {
  F32 total = 0.0F;
  for (size_t i = 0; i < filter.size(); ++i) total = fma(filter[i], inputs[inputs.size() - filter.size() + i], total);
  return activate(Activation::silu, total);
}

void lower(const DeltaNet& op, Plan& plan) {
  const DeltaShape& s = op.shape;
  DeltaProblem problem{static_cast<int>(s.key_heads),
                       static_cast<int>(s.heads),
                       static_cast<int>(s.key_dim),
                       static_cast<int>(s.value_dim),
                       static_cast<int>(s.taps),
                       op.keys_tiled,
                       op.gate_activation,
                       op.qkv,
                       op.gate,
                       op.y,
                       keeps_earlier_states(op.batch)};
  const Batch& batch = op.batch;
  const int64_t sequences = batch.state_slots.rows;
  Args args;
  args.tensor("qkv", op.qkv).tensor("gate", op.gate).tensor("y", op.y);
  args.tensor("strength", op.strength).tensor("decay", op.decay).tensor("filter", op.filter);
  args.tensor("decay_rate", op.decay_rate).tensor("decay_bias", op.decay_bias);
  args.tensor("norm", op.norm.weight).real("eps", op.norm.eps);
  StatefulSequence::pass(batch, op.states, args);

  const int64_t prompt_rows = op.y.rows - batch.single_rows;
  if (op.batch_invariant || problem.keeps_earlier || prompt_rows < kFewestChunkedRows ||
      !has_chunked_delta(problem, plan.target())) {
    problem.next = plain_fragments_for_next_op(op.y, plan);
    pack_for_next_op(problem.next, plan).pass(args, "next");
    return launch_recurrent_delta(problem, sequences, std::move(args), plan);
  }
  if (batch.single_rows > 0) launch_recurrent_delta(problem, batch.single_rows, args, plan);
  launch_chunked_delta(problem, prompt_rows, sequences - batch.single_rows, std::move(args), plan);
}

}  // namespace bitmill::gpu
