// The short convolution. A thread takes a few channels through a chunk of one sequence's rows, with a window of the
// last inputs in its registers. A state is that window, [taps - 1][channels]. Only a sequence's first chunk reads the
// state, so the same threads write it, and a slot can be replaced in place.
#include <algorithm>

#include "gpu/kernels/attention/paged_cache.h"
#include "gpu/kernels/common/math.h"
#include "gpu/kernels/common/tensor_ref.h"
#include "gpu/kernels/lower.h"
#include "gpu/kernels/mamba/sequence.h"
#include "ops/mamba.h"

namespace bitmill::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kChunkRows = 32;
static_assert(kChunkRows >= kMaxConvTaps, "a later chunk's window lies within the step");

struct ConvProblem {
  int channels = 0;
  int taps = 0;
  TensorKind x, input_gate, output_gate, y;
  bool bias = false;
  Activation activation = Activation::none;
  bool keeps_earlier = false;
  int rows_at_once = 1;  // whose loads are in flight together

  auto operator<=>(const ConvProblem&) const = default;

  /// The channels of a thread, as many as leave its filter and window in registers.
  [[nodiscard]] int run() const { return taps <= 4 ? 4 : taps <= 8 ? 2 : 1; }
  [[nodiscard]] int blocks_a_chunk() const { return ceil_div(channels, kThreads * run()); }
};

class Convolution {
 public:
  Convolution(KernelBuilder& k, const ConvProblem& p, const StatefulSequence& sequence, U32 channel)
      : k_(k), p_(p), sequence_(sequence), channel_(channel), window_(k.variables<float>((p.taps - 1) * p.run())) {}

  /// `offset` is that of the chunk's first row in its sequence.
  void run(U32 offset) {
    filter_ = by_tap(p_.taps, [&](int tap) { return of_channels(k_.constant<float>("filter"), tap).load(p_.run()); });
    bias_ = p_.bias ? of_channels(k_.constant<float>("bias"), 0).load(p_.run()) : Vals<float>(p_.run());
    k_.when(offset == 0, [&] {
      assign(window_, sequence_.old_state(static_cast<int>(window_.size()), [&](Ptr<float> state) {
        return by_tap(p_.taps - 1, [&](int tap) { return of_channels(state, tap).load(p_.run()); });
      }));
    });
    k_.await_previous_kernel();

    const U32 first = sequence_.first_row() + offset;
    const U32 end = min(first + kChunkRows, sequence_.end_row());
    k_.when((offset > 0) & (first < end), [&] { load_window_before(first); });
    k_.loop(first, end, p_.rows_at_once, [&](U32 row) {
      std::vector<Vals<float>> inputs, gates;
      for (int i = 0; i < p_.rows_at_once; ++i) {
        inputs.push_back(input(min(row + i, end - 1)));
        gates.push_back(load_or_ones("output_gate", p_.output_gate, min(row + i, end - 1)));
      }
      for (int i = 0; i < p_.rows_at_once; ++i) {
        k_.when(i == 0 ? Bool(true) : row + i < end, [&] { advance(row + i, inputs[i], gates[i]); });
      }
    });
    k_.when(offset == 0, [&] {
      k_.when(end < sequence_.end_row(), [&] { load_window_before(sequence_.end_row()); });
      store_window(sequence_.new_state());
    });
  }

 private:
  static Vals<float> by_tap(int taps, const std::function<Vals<float>(int)>& load) {
    Vals<float> values;
    for (int tap = 0; tap < taps; ++tap) {
      for (const F32& value : load(tap)) values.push_back(value);
    }
    return values;
  }

  [[nodiscard]] Ptr<float> of_channels(Ptr<float> rows, int row) const { return rows + channel_ + row * p_.channels; }

  [[nodiscard]] Vals<float> load_or_ones(const char* name, TensorKind kind, U32 row) const {
    return kind ? (TensorRef(k_, name, kind).row(row) + channel_).load(p_.run()) : Vals<float>(p_.run(), 1.0F);
  }

  [[nodiscard]] Vals<float> input(U32 row) const {
    Vals<float> values = load_or_ones("x", p_.x, row);
    const Vals<float> gate = load_or_ones("input_gate", p_.input_gate, row);
    for (int c = 0; c < p_.run(); ++c) values[c] = values[c] * gate[c];
    return values;
  }

  void load_window_before(U32 row) const {
    assign(window_, by_tap(p_.taps - 1, [&](int tap) { return input(row - (p_.taps - 1 - tap)); }));
  }

  void store_window(Ptr<float> state) const {
    for (int tap = 0; tap + 1 < p_.taps; ++tap) {
      of_channels(state, tap).store(read(slice(window_, tap * p_.run(), p_.run())));
    }
  }

  void advance(U32 row, const Vals<float>& newest, const Vals<float>& gate) const {
    Vals<float> inputs = read(window_);
    inputs.insert(inputs.end(), newest.begin(), newest.end());
    Vals<float> y = bias_;
    for (int i = 0; i < std::ssize(inputs); ++i) y[i % p_.run()] = fma(filter_[i], inputs[i], y[i % p_.run()]);
    for (int c = 0; c < p_.run(); ++c) y[c] = activate(p_.activation, y[c]) * gate[c];
    (TensorRef(k_, "y", p_.y).row(row) + channel_).store(y);
    assign(window_, slice(inputs, p_.run(), static_cast<int>(window_.size())));
    if (p_.keeps_earlier) sequence_.keep_state_after(row, [&](Ptr<float> state) { store_window(state); });
  }

  KernelBuilder& k_;
  const ConvProblem& p_;
  const StatefulSequence& sequence_;
  U32 channel_;
  Vars<float> window_;  // [tap][channel]
  Vals<float> filter_;
  Vals<float> bias_;
};

Kernel short_conv(const ConvProblem& p, const Target& target) {
  KernelBuilder k("short_conv", target, {kThreads, 4});
  k.release_next_kernel();
  // A single row is a chunk. After those, a spare chunk behind each sequence spares a sum over the others.
  const U32 single_rows = k.scalar<uint32_t>("single_rows");
  const auto first_chunk = [&](U32 sequence, U32 start) { return (start - single_rows) / kChunkRows + sequence; };
  const U32 chunk = k.block_index() / p.blocks_a_chunk();
  const Bool is_single = chunk < single_rows;
  const U32 found = find_sequence(k, single_rows, [&](U32 s, U32 start) { return first_chunk(s, start) <= chunk; });
  const U32 index = select(is_single, chunk, found);
  const StatefulSequence sequence(k, index);
  const U32 offset = select(is_single, U32(0), (chunk - first_chunk(index, sequence.first_row())) * kChunkRows);
  const U32 channel = (k.block_index() % p.blocks_a_chunk() * kThreads + k.thread_index()) * p.run();
  sequence.if_valid([&] {
    k.when(
        channel < p.channels, [&] { Convolution(k, p, sequence, channel).run(offset); },
        [&] { k.await_previous_kernel(); });
  });
  return k.finish();
}

}  // namespace

void lower(const ShortConv& op, Plan& plan) {
  const Batch& batch = op.batch;
  const int64_t prompt_rows = op.x.rows - batch.single_rows;
  const ConvProblem problem{.channels = static_cast<int>(op.x.cols),
                            .taps = static_cast<int>(op.filter.rows),
                            .x = op.x,
                            .input_gate = op.input_gate,
                            .output_gate = op.output_gate,
                            .y = op.y,
                            .bias = static_cast<bool>(op.bias),
                            .activation = op.activation,
                            .keeps_earlier = keeps_earlier_states(batch),
                            .rows_at_once = prompt_rows > 0 ? 4 : 1};
  Args args;
  args.tensor("x", op.x).tensor("input_gate", op.input_gate).tensor("output_gate", op.output_gate).tensor("y", op.y);
  args.tensor("filter", op.filter).tensor("bias", op.bias);
  StatefulSequence::pass(batch, op.states, args);
  const int64_t chunks = batch.state_slots.rows + prompt_rows / kChunkRows;
  plan.launch(short_conv, problem, {chunks * problem.blocks_a_chunk()}, std::move(args));
  plan.note_idle_blocks();  // it leaves the SMs' shared memory free
}

}  // namespace bitmill::gpu
