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
    const Bool writes = (k_.warp() == 0) & (k_.lane() * kRun < p_.value_dim);
    const U32 output = min(k_.lane() * kRun, p_.value_dim - kRun);
    const Vals<float> norm = (k_.constant<float>("norm") + output).load(kRun);
    k_.await_previous_kernel();

    // Each token's operands are fetched during the one before.
    const Vars<float> gates = k_.variables<float>(2);
    const Vars<float> output_gate = k_.variables<float>(kRun);
    const auto fetch = [&](U32 row) {
      for (const Channel& c : channels) c.inputs.back().set(head.input(row, c.index, 1)[0]);
      const auto [strength, decay] = head.load_gates(row);
      assign(gates, {strength, decay});
      assign(output_gate, (head.gate(row) + output).load(kRun));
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
      Vals<float> gain = read(output_gate);
      for (int i = 0; i < kRun; ++i) gain[i] = activate(Activation::silu, gain[i]) * norm[i];
      k_.when(row + 1 < head.end_row(), [&] { fetch(row + 1); });
      k_.sync_block();
      advance(state, strength, decay);
      k_.sync_block();
      k_.when(k_.warp() == 0, [&] {
        Vals<float> y = (output_ + output).load(kRun);
        const F32 factor = head.output_factor(warp_sum(select(writes, sum_of_squares(y), F32(0.0F))));
        for (int i = 0; i < kRun; ++i) y[i] = y[i] * factor * gain[i];
        k_.when(writes, [&] { (head.y(row) + output).store(y); });
      });
    });

    for (int i = 0; i < std::ssize(offsets); ++i) {
      (head.new_state() + own_state + offsets[i]).store(read(slice(state, i * kRun, kRun)));
    }
    for (const Channel& c : channels) {
      k_.when(c.real, [&] {
        for (int i = 0; i + 1 < p_.taps; ++i) (head.new_state() + head.history_offset(i, c.index)).store(*c.inputs[i]);
      });
    }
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

  [[nodiscard]] Vals<float> own_columns(int first) const {
    Vals<float> values;
    for (int c = 0; c < p_.key_dim; c += layout_.lanes * kRun) {
      for (const F32& v : (mixed_ + first_key() + (first + c)).load(kRun)) values.push_back(v);
    }
    return values;
  }

  // With S the state before the token, the output is decay * S^T q + delta * (k . q), so no sum waits for another.
  void advance(const Vars<float>& state, F32 strength, F32 decay) const {
    const auto across = [&](F32 partial) { return warp_sum(partial, {.count = layout_.lanes}); };
    const Vals<float> q = own_columns(0);
    const Vals<float> key = own_columns(p_.key_dim);
    const F32 q_factor = rsqrt(across(dot(q, q)) + kDeltaNormEps);
    const F32 key_factor = rsqrt(across(dot(key, key)) + kDeltaNormEps);
    const F32 overlap = across(dot(q, key));
    for (int r = 0; r < layout_.rows; ++r) {
      const Vars<float> row = slice(state, r * layout_.columns, layout_.columns);
      const Vals<float> old = read(row);
      const F32 value = (mixed_ + first_value() + (2 * p_.key_dim + r * value_step())).load();
      const F32 recalled = across(dot(old, key)) * (decay * key_factor);
      const F32 delta = (value - recalled) * (strength * key_factor);
      const F32 output = fma(across(dot(old, q)), decay, delta * overlap) * q_factor;
      k_.when(first_key() == 0, [&] { (output_ + first_value() + r * value_step()).store(output); });
      for (int c = 0; c < layout_.columns; ++c) row[c].set(fma(key[c], delta, old[c] * decay));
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
  k.await_previous_kernel();
  claim_half_of_sm(k);
  return k.finish();
}

}  // namespace

void launch_recurrent_delta(const DeltaProblem& problem, int64_t sequences, Args args, Plan& plan) {
  const int64_t heads = sequences * problem.heads;
  const int64_t blocks = plan.target().is_hopper() ? std::max<int64_t>(heads, plan.target().sm_count) : heads;
  plan.launch(recurrent_delta, problem, {blocks}, args.integer("sequences", sequences));
}

}  // namespace bitmill::gpu
