// A block goes through the chunks of one head of one sequence. Each warp has 16 elements of v, and works on the
// transposes of chunk.h's equations: then each result, as C fragments, is the A operand of the next product, and the
// state never leaves the registers.
#include <bit>

#include "gpu/kernels/common/ring.h"
#include "gpu/kernels/delta/chunk.h"

namespace bitmill::gpu {
namespace {

constexpr int kRun = 4;

/// A warp's 16 rows of the transposed state, which stand for `scaled` times `factor`.
struct State {
  VarFragmentC scaled;
  Var<float> factor;
};

class Scan {
 public:
  Scan(KernelBuilder& k, const DeltaProblem& p)
      : k_(k),
        p_(p),
        layout_(p),
        output_pitch_(p.value_dim + 4),
        outputs_(k.shared<float>(2 * kChunkTokens * output_pitch_)),
        stages_(std::min(4, (k.target().shared_bytes_per_block - k.shared_bytes() - 256) / layout_.bytes)),
        records_(k.shared<uint8_t>(stages_ * layout_.bytes, 128)),
        landed_(Mbarrier::allocate(k, stages_)) {
    k.when(k.thread_index() < stages_, [&] { landed_[k.thread_index()].init(fetch_arrivals(k.target())); });
    publish_barriers(k);
    k.sync_block();
  }

  void run(const DeltaHead& head, Bytes first_record) const {
    const U32 chunks = ceil_div(head.end_row() - head.first_row(), kChunkTokens);
    const auto fetch_record = [&](U32 chunk, U32 stage) {
      k_.when((k_.warp() == 0) & (chunk < chunks), [&] {
        fetch(k_, landed_[stage], records_ + stage * layout_.bytes, first_record + mul_wide(chunk, layout_.bytes),
              layout_.bytes);
      });
    };
    k_.loop(stages_, [&](U32 stage) { fetch_record(stage, stage); });
    const FragmentLane lane(k_.lane());
    const U32 own_state = (k_.warp() * kFragmentRows + lane.row()) * p_.key_dim + lane.column();
    std::vector<int> offsets;  // of each pair of cells
    for (const Cell cell : FragmentC<>::zeros(p_.key_dim).cells()) {
      if (cell.column % 2 == 0) offsets.push_back(cell.row * p_.key_dim + cell.column);
    }
    const State state{{k_, FragmentC<>(head.old_state(own_state, offsets, 2))}, k_.variable<float>(1.0F)};

    const RingCursor cursor(k_, stages_);
    k_.loop(chunks, [&](U32 chunk) {
      const U32 row = head.first_row() + chunk * kChunkTokens + k_.thread_index() / token_lanes();
      const Vals<float> gate =
          own_runs([&](U32 at) { return (head.gate(min(row, head.end_row() - 1)) + at).load(kRun); });
      const Ptr<float> outputs = outputs_ + chunk % 2 * (kChunkTokens * output_pitch_);
      landed_[cursor.stage()].await(cursor.parity());
      advance(state, records_ + cursor.stage() * layout_.bytes, outputs);
      k_.sync_block();
      fetch_record(chunk + stages_, cursor.stage());
      cursor.advance();
      write(head, row, outputs, gate);
    });

    const FragmentC last = (*state.scaled).map([&](Cell, F32 v) { return v * *state.factor; });
    for (int i = 0; i < std::ssize(offsets); ++i) {
      (head.new_state() + own_state + offsets[i]).store(slice(last.registers(), 2 * i, 2));
    }
    k_.loop(k_.thread_index(), p_.channels(), k_.threads(), [&](U32 channel) {
      Vals<float> history(p_.taps - 1);
      for (int i = 0; i + 1 < p_.taps; ++i) {
        history[i] = head.input_or_history(head.end_row() - head.first_row() + i, channel, 1)[0];
      }
      for (int i = 0; i + 1 < p_.taps; ++i) (head.new_state() + head.history_offset(i, channel)).store(history[i]);
    });
  }

 private:
  /// sums + a b^T. A triangular b has nothing above its diagonal.
  [[nodiscard]] FragmentC<> add_product(FragmentC<> sums, const std::vector<FragmentA>& a, const RowTile& b,
                                        bool triangular) const {
    for (int step = 0; step < std::ssize(a); ++step) {
      const int first = step * kFragmentDepth;
      for (int n = triangular ? first : 0; n < sums.columns(); n += 16) {
        sums.place(n, mma(a[step], load_b(k_.lane(), Major::k, b.from(n).tile(first)), sums.column_range(n, 16)));
      }
    }
    return sums;
  }

  /// Multiplies each token's column by `factor`, and by its entry of the floats at `factors`.
  [[nodiscard]] FragmentC<> scale_tokens(const FragmentC<>& tile, Bytes factors, F32 factor = 1.0F) const {
    std::vector<Vals<float>> pairs;
    for (int n = 0; n < kChunkTokens; n += 8) {
      pairs.push_back((factors.as<float>() + FragmentLane(k_.lane()).column() + n).load(2));
    }
    return tile.map([&](Cell cell, F32 v) { return v * (pairs[cell.column / 8][cell.column % 2] * factor); });
  }

  /// Chooses the state's factor so that f16 holds both the state and the chunk's values. Returns its inverse.
  [[nodiscard]] F32 fit_range(const State& state, Bytes record) const {
    const F32 of_state = max_magnitude((*state.scaled).registers()) * *state.factor;
    const F32 of_values = ((record + layout_.v_factors).as<float>() + k_.lane()).load() * float{1 << kDeltaBinade};
    const Excess excess(largest_bits({of_state, of_values}), kDeltaBinade, kDeltaBinade);
    k_.when(excess.factor() != *state.factor, [&] {
      state.scaled.set((*state.scaled).map([&](Cell, F32 v) { return v * *state.factor * excess.inverse(); }));
      state.factor.set(excess.factor());
    });
    return excess.inverse();
  }

  void advance(const State& state, Bytes record, Ptr<float> outputs) const {
    const F32 inverse = fit_range(state, record);
    const FragmentC zeros = FragmentC<>::zeros(kChunkTokens);
    const RowTile keys = layout_.k.in(record);

    // V - G K S and G Q S.
    const FragmentC old_state = *state.scaled;
    const std::vector<FragmentA> operand = to_a(old_state);
    const FragmentC recalled = scale_tokens(add_product(zeros, operand, keys, false), record + layout_.from_start);
    FragmentC output =
        scale_tokens(add_product(zeros, operand, layout_.q.in(record), false), record + layout_.from_start);
    FragmentC values = zeros;
    const RowTile own_values = layout_.v.in(record + k_.warp() * (2 * kFragmentRows));
    for (int n = 0; n < kChunkTokens; n += 16)
      values.place(n, to_c(load_a(k_.lane(), Major::mn, own_values.from(n).tile(0))));
    const FragmentC missing = scale_tokens(values, record + layout_.v_factors, inverse).map([&](Cell cell, F32 v) {
      return v - recalled[cell];
    });

    // U, and with it the output.
    const FragmentC written = add_product(zeros, to_a(missing), layout_.solve.in(record), true);
    output = add_product(output, to_a(written), layout_.attend.in(record), true);
    const FragmentLane lane(k_.lane());
    const Ptr<float> own = outputs + (lane.column() * output_pitch_ + k_.warp() * kFragmentRows + lane.row());
    const F32 factor = *state.factor;
    for (const Cell cell : output.cells())
      (own + (cell.column * output_pitch_ + cell.row)).store(output[cell] * factor);

    // The state after the chunk.
    const std::vector<FragmentA> lasting = to_a(scale_tokens(written, record + layout_.to_end));
    const F32 decay = ((record + layout_.from_start).as<float>() + (kChunkTokens - 1)).load();
    FragmentC next = old_state.map([&](Cell, F32 v) { return v * decay; });
    for (int n = 0; n < p_.key_dim; n += 16) {
      for (int step = 0; step < std::ssize(lasting); ++step) {
        const FragmentB b = load_b(k_.lane(), Major::mn, keys.from(step * kFragmentDepth).tile(n));
        next.place(n, mma(lasting[step], b, next.column_range(n, 16)));
      }
    }
    state.scaled.set(next);
  }

  // For the norm, a token's output lies across a few lanes in interleaved runs.
  [[nodiscard]] int token_lanes() const { return k_.threads() / kChunkTokens; }
  [[nodiscard]] U32 run_start(int run) const {
    return (k_.thread_index() % token_lanes() + run * token_lanes()) * kRun;
  }
  [[nodiscard]] Vals<float> own_runs(const std::function<Vals<float>(U32)>& load) const {
    Vals<float> values;
    for (int run = 0; run < 16 / kRun; ++run) {
      for (const F32& v : load(run_start(run))) values.push_back(v);
    }
    return values;
  }

  void write(const DeltaHead& head, U32 row, Ptr<float> outputs, const Vals<float>& gate) const {
    const Ptr<float> token = outputs + k_.thread_index() / token_lanes() * output_pitch_;
    Vals<float> y = own_runs([&](U32 at) { return (token + at).load(kRun); });
    const Vals<float> norm = own_runs([&](U32 at) { return (k_.constant<float>("norm") + at).load(kRun); });
    const F32 factor = head.output_factor(warp_sum(sum_of_squares(y), {.count = token_lanes()}));
    for (size_t i = 0; i < y.size(); ++i) y[i] = y[i] * factor * norm[i] * activate(p_.gate_activation, gate[i]);
    k_.when(row < head.end_row(), [&] {
      for (int run = 0; run < 16 / kRun; ++run) (head.y(row) + run_start(run)).store(slice(y, run * kRun, kRun));
    });
  }

  KernelBuilder& k_;
  const DeltaProblem& p_;
  ChunkRecord layout_;
  int output_pitch_;
  Ptr<float> outputs_;  // two chunks' worth, so that one barrier a chunk is enough
  int stages_;
  Bytes records_;
  Mbarrier landed_;
};

Kernel scan_chunks(const DeltaProblem& p, const Target& target) {
  KernelBuilder k("scan_chunks", target, {p.value_dim / 16 * kWarpSize});
  const Scan scan(k, p);
  const U32 sequence = k.block_index() / p.heads + k.scalar<uint32_t>("single_rows");
  const U32 head_index = k.block_index() % p.heads;
  const DeltaHead head(k, p, sequence, head_index);
  k.await_previous_kernel();
  k.release_next_kernel();
  head.if_valid(
      [&] { scan.run(head, ChunkRecord(p).in_scratch(k, first_chunk(k, sequence, head.first_row()), head_index)); });
  return k.finish();
}

}  // namespace

bool has_chunked_delta(const DeltaProblem& problem, const Target& target) {
  return !target.is_apple() && std::has_single_bit<unsigned>(problem.value_dim);
}

void launch_chunked_delta(const DeltaProblem& problem, int64_t rows, int64_t sequences, Args args, Plan& plan) {
  const int64_t chunks = rows / kChunkTokens + sequences;
  args.pointer("records", plan.scratch(chunks * problem.heads * ChunkRecord(problem).bytes)).integer("chunks", chunks);
  plan.launch(prepare_chunks, problem, {chunks * problem.heads}, args);
  plan.launch(scan_chunks, problem, {sequences * problem.heads}, std::move(args));
}

}  // namespace bitmill::gpu
