// Gated DeltaNet a token at a time, in f32: the whole op in one launch. A block holds one head's state in registers,
// and fetches it while the previous kernel still runs.
#include "gpu/kernels/common/chain.h"
#include "gpu/kernels/delta/delta.h"

namespace bitmill::gpu {
namespace {

constexpr int kRun = 4;

/// A row of the state, which is one element of v, lies across a few lanes in interleaved runs.
struct Layout {
  explicit Layout(const DeltaProblem& p) : lanes(p.key_dim % (8 * kRun) == 0 ? 8 : 4), columns(p.key_dim / lanes) {
    const int warp_passes = p.value_dim * lanes / kWarpSize;
    int warps = std::min(8, warp_passes);
    while (warp_passes % warps != 0) --warps;
    threads = warps * kWarpSize;
    rows = warp_passes / warps;
  }

  int lanes;
  int columns;  // of a lane
  int threads = 0;
  int rows = 0;  // of a lane, `threads / lanes` apart
};

/// A channel that this thread convolves.
struct Channel {
  U32 index;
  Bool real;
  Vals<float> filter;
  Vars<float> inputs;  // the history, then the token's own
};

F32 dot(const Vals<float>& a, const Vals<float>& b) {
  Vals<float> sums(2);
  for (size_t i = 0; i < a.size(); ++i) sums[i % 2] = fma(a[i], b[i], sums[i % 2]);
  return sum(sums);
}

class Recurrence {
 public:
  Recurrence(KernelBuilder& k, const DeltaProblem& p)
      : k_(k), p_(p), layout_(p), mixed_(k.shared<float>(p.channels())), output_(k.shared<float>(p.value_dim)) {}

  void run(const DeltaHead& head) {
    const std::vector<int> offsets = state_offsets();
    const U32 own_state = first_value() * p_.key_dim + first_key();
    Vars<float> state;
    for (const F32& v : head.old_state(own_state, offsets, kRun)) state.push_back(k_.variable(v));
    const std::vector<Channel> channels = open_channels(head);
    const U32 from_last = k_.threads() - 1 - k_.thread_index();  // the last threads have the fewest channels
    const U32 output = min(from_last, p_.value_dim - 1);
    const F32 norm = (k_.constant<float>("norm") + output).load();
    const auto store_state = [&](const Ptr<float>& to) {
      for (int i = 0; i < std::ssize(offsets); ++i) {
        (to + own_state + offsets[i]).store(read(slice(state, i * kRun, kRun)));
      }
      for (const Channel& c : channels) {
        k_.when(c.real, [&] {
          for (int i = 0; i + 1 < p_.taps; ++i) (to + head.history_offset(i, c.index)).store(*c.inputs[i]);
        });
      }
    };
    k_.await_previous_kernel();

    // Each token's operands are fetched during the one before.
    const Vars<float> gates = k_.variables<float>(3);
    const auto fetch = [&](U32 row) {
      for (const Channel& c : channels) c.inputs.back().set(head.input(row, c.index, 1)[0]);
      const auto [strength, decay] = head.load_gates(row);
      assign(gates, {strength, decay, (head.gate(row) + output).load()});
    };
    fetch(head.first_row());
    k_.loop(head.first_row(), head.end_row(), 1, [&](U32 row) {
      for (const Channel& c : channels) {
        const Vals<float> inputs = read(c.inputs);
        k_.when(c.real, [&] { (mixed_ + c.index).store(convolve(c.filter, inputs)); });
        for (int i = 0; i + 1 < p_.taps; ++i) c.inputs[i].set(inputs[i + 1]);
      }
      const F32 strength = activate(Activation::sigmoid, *gates[0]);
      const F32 decay = exp2(head.log_decay(*gates[1]));
      const F32 gain = activate(p_.gate_activation, *gates[2]) * norm;
      fetch(min(row + 1, head.end_row() - 1));
      k_.sync_block();
      advance(state, strength, decay);
      k_.sync_block();
      const Vals<float> some = (output_ + min(k_.lane() * kRun, p_.value_dim - kRun)).load(kRun);
      const F32 squares = warp_sum(select(k_.lane() * kRun < p_.value_dim, sum_of_squares(some), F32(0.0F)));
      const F32 y = (output_ + output).load() * head.output_factor(squares) * gain;
      k_.when(from_last < p_.value_dim, [&] { (head.y(row) + output).store(y); });
      if (p_.next) {
        PackedRef(k_, "next", p_.next)
            .store_runs(row, head.index() * p_.value_dim + output, {y}, {1.0F}, from_last < p_.value_dim);
      }
      if (p_.keeps_earlier) head.in_slot(head.slot_after(row), store_state);
    });
    if (!p_.keeps_earlier) store_state(head.new_state());
  }

 private:
  [[nodiscard]] U32 first_value() const { return k_.thread_index() / layout_.lanes; }
  [[nodiscard]] U32 first_key() const { return k_.thread_index() % layout_.lanes * kRun; }
  [[nodiscard]] int value_step() const { return layout_.threads / layout_.lanes; }

  [[nodiscard]] std::vector<int> state_offsets() const {
    std::vector<int> offsets;
    for (int r = 0; r < layout_.rows; ++r) {
      for (int c = 0; c < p_.key_dim; c += layout_.lanes * kRun) offsets.push_back(r * value_step() * p_.key_dim + c);
    }
    return offsets;
  }

  [[nodiscard]] std::vector<Channel> open_channels(const DeltaHead& head) const {
    std::vector<int> history;
    for (int i = 0; i + 1 < p_.taps; ++i) history.push_back(i * p_.channels());
    std::vector<Channel> channels;
    for (int first = 0; first < p_.channels(); first += k_.threads()) {
      const U32 index = min(k_.thread_index() + first, p_.channels() - 1);
      const Bool real = first + k_.threads() <= p_.channels() ? Bool(true) : k_.thread_index() + first < p_.channels();
      Channel channel{index, real, head.filter(index)};
      for (const F32& v : head.old_state(head.history_offset(0, index), history, 1)) {
        channel.inputs.push_back(k_.variable(v));
      }
      channel.inputs.push_back(k_.variable<float>());
      channels.push_back(std::move(channel));
    }
    return channels;
  }

  /// This lane's columns from `column` on, of the q or k at `first`.
  [[nodiscard]] Vals<float> own_run(int first, int column) const {
    return (mixed_ + first_key() + (first + column * layout_.lanes)).load(kRun);
  }

  // With S the state before the token, the output is decay * S^T q + delta * (k . q), so no sum waits for another.
  void advance(const Vars<float>& state, F32 strength, F32 decay) const {
    const auto across = [&](F32 partial) { return warp_sum(partial, {.count = layout_.lanes}); };
    const auto row = [&](int r) { return read(slice(state, r * layout_.columns, layout_.columns)); };
    Vals<float> key;
    for (int c = 0; c < layout_.columns; c += kRun) std::ranges::copy(own_run(p_.key_dim, c), std::back_inserter(key));
    Vals<float> outputs(layout_.rows);
    F32 q_squares = 0.0F;
    F32 overlap = 0.0F;
    for (int c = 0; c < layout_.columns; c += kRun) {  // a run at a time, since there are no registers for all of q
      const Vals<float> q = own_run(0, c);
      for (int i = 0; i < kRun; ++i) {
        q_squares = fma(q[i], q[i], q_squares);
        overlap = fma(q[i], key[c + i], overlap);
        for (int r = 0; r < layout_.rows; ++r) outputs[r] = fma(*state[r * layout_.columns + c + i], q[i], outputs[r]);
      }
    }
    const F32 q_factor = rsqrt(across(q_squares) + kDeltaNormEps);
    const F32 key_factor = rsqrt(across(dot(key, key)) + kDeltaNormEps);
    overlap = across(overlap);
    Vals<float> deltas;
    for (int r = 0; r < layout_.rows; ++r) {
      const F32 value = (mixed_ + first_value() + (2 * p_.key_dim + r * value_step())).load();
      const F32 recalled = across(dot(row(r), key)) * (decay * key_factor);
      deltas.push_back((value - recalled) * (strength * key_factor));
      outputs[r] = fma(across(outputs[r]), decay, deltas[r] * overlap) * q_factor;
    }
    k_.when(first_key() == 0, [&] {
      for (int r = 0; r < layout_.rows; ++r) (output_ + first_value() + r * value_step()).store(outputs[r]);
    });
    for (int i = 0; i < std::ssize(state); ++i) {
      state[i].set(fma(key[i % layout_.columns], deltas[i / layout_.columns], *state[i] * decay));
    }
  }

  KernelBuilder& k_;
  const DeltaProblem& p_;
  Layout layout_;
  Ptr<float> mixed_;  // q, k and v after the convolution
  Ptr<float> output_;
};

Kernel recurrent_delta(const DeltaProblem& p, const Target& target) {
  KernelBuilder k("recurrent_delta", target, {Layout(p).threads, kChainBlocksPerSm});
  k.release_next_kernel();
  Recurrence recurrence(k, p);
  k.loop(k.block_index(), k.scalar<uint32_t>("sequences") * p.heads, k.block_count(), [&](U32 index) {
    const DeltaHead head(k, p, index / p.heads, index % p.heads);
    head.if_valid([&] { recurrence.run(head); });
  });
  claim_half_of_sm(k);
  return k.finish();
}

}  // namespace

void launch_recurrent_delta(const DeltaProblem& problem, int64_t sequences, Args args, Plan& plan) {
  const int64_t heads = sequences * problem.heads;
  const int64_t blocks = plan.target().is_hopper() ? std::max<int64_t>(heads, plan.target().sm_count) : heads;
  plan.launch(recurrent_delta, problem, {blocks}, args.integer("sequences", sequences));
  if (heads != plan.target().sm_count && plan.target().is_hopper()) plan.note_idle_blocks();  // some SMs empty early
}

}  // namespace bitmill::gpu
