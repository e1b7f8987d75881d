// A block goes through the chunks of one head of one sequence. Each warp has 16 elements of v, and works on the
// transposes of chunk.h's equations: then each result, as C fragments, is the A operand of the next product, and the
// state never leaves the registers.
#include <bit>

#include "gpu/kernels/common/ring.h"
#include "gpu/kernels/delta/chunk.h"

namespace bitmill::gpu {
namespace {

constexpr int kRun = 4;

/// Sixteen rows, as a C fragment for each eight columns.
using Strip = std::vector<Vals<float>>;
/// The same as an A fragment for each sixteen.
using Operand = std::vector<Vals<uint32_t>>;

Operand as_operand(const Strip& strip) {
  Operand a(strip.size() / 2);
  for (size_t n = 0; n < strip.size(); ++n) {
    for (const int i : {0, 2}) a[n / 2].push_back(pack_clamped(strip[n][i], strip[n][i + 1]));
  }
  return a;
}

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
    const U32 own_state = (k_.warp() * 16 + k_.lane() / 4) * p_.key_dim + k_.lane() % 4 * 2;
    std::vector<int> offsets;
    for (int d = 0; d < p_.key_dim; d += 8) offsets.insert(offsets.end(), {d, d + 8 * p_.key_dim});
    Vars<float> state;
    for (const F32& v : head.old_state(own_state, offsets, 2)) state.push_back(k_.variable(v));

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

    for (int i = 0; i < std::ssize(offsets); ++i) {
      (head.new_state() + own_state + offsets[i]).store(read(slice(state, 2 * i, 2)));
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
  /// sums += a b^T. A triangular b has nothing above its diagonal.
  void add_product(Strip& sums, const Operand& a, Bytes record, const HalfRows& b, bool triangular) const {
    for (int step = 0; step < std::ssize(a); ++step) {
      for (int n = triangular ? 2 * step : 0; n < std::ssize(sums); n += 2) {
        const Vals<uint32_t> pair = load_matrices(b.across_first(record, k_.lane(), 8 * n, 16 * step), 4);
        for (int i = 0; i < 2; ++i) sums[n + i] = mma(a[step], slice(pair, 2 * i, 2), sums[n + i]);
      }
    }
  }

  /// Multiplies each token's column by its entry of the floats at `factors`.
  void scale_tokens(Strip& strip, Bytes factors) const {
    for (int n = 0; n < std::ssize(strip); ++n) {
      const Vals<float> pair = (factors.as<float>() + k_.lane() % 4 * 2 + 8 * n).load(2);
      for (int i = 0; i < 4; ++i) strip[n][i] = strip[n][i] * pair[i % 2];
    }
  }

  void advance(const Vars<float>& state_variables, Bytes record, Ptr<float> outputs) const {
    Strip state;
    for (int i = 0; i < p_.key_dim / 2; i += 4) state.push_back(read(slice(state_variables, i, 4)));
    const Strip zeros(kChunkTokens / 8, Vals<float>(4));
    Strip missing = zeros;
    Strip output = zeros;
    const Operand old_state = as_operand(state);
    for (int step = 0; step < std::ssize(old_state); ++step) {
      add_product(missing, {old_state[step]}, record + 32 * step, layout_.k, false);
      add_product(output, {old_state[step]}, record + 32 * step, layout_.q, false);
    }
    scale_tokens(missing, record + layout_.from_start);
    scale_tokens(output, record + layout_.from_start);
    for (int n = 0; n < kChunkTokens / 8; n += 2) {
      const Vals<uint32_t> v =
          load_matrices(layout_.v.across_first(record + k_.warp() * 32, k_.lane(), 8 * n, 0), 4, true);
      for (int i = 0; i < 8; ++i) missing[n + i / 4][i % 4] = unpack_f16(v[i / 2], i % 2) - missing[n + i / 4][i % 4];
    }

    Strip written = zeros;
    add_product(written, as_operand(missing), record, layout_.solve, true);
    add_product(output, as_operand(written), record, layout_.attend, true);
    const Ptr<float> own = outputs + (k_.lane() % 4 * 2 * output_pitch_ + k_.warp() * 16 + k_.lane() / 4);
    for (int i = 0; i < kChunkTokens / 2; ++i) {
      (own + ((i / 4 * 8 + i % 2) * output_pitch_ + i / 2 % 2 * 8)).store(output[i / 4][i % 4]);
    }

    scale_tokens(written, record + layout_.to_end);
    const Operand lasting = as_operand(written);
    const F32 decay = ((record + layout_.from_start).as<float>() + (kChunkTokens - 1)).load();
    for (int n = 0; n < std::ssize(state); n += 2) {
      for (int i = 0; i < 8; ++i) state[n + i / 4][i % 4] = state[n + i / 4][i % 4] * decay;
      for (int step = 0; step < std::ssize(lasting); ++step) {
        const Vals<uint32_t> pair = load_matrices(layout_.k.down_first(record, k_.lane(), 16 * step, 8 * n), 4, true);
        for (int i = 0; i < 2; ++i) state[n + i] = mma(lasting[step], slice(pair, 2 * i, 2), state[n + i]);
      }
    }
    for (int n = 0; n < std::ssize(state); ++n) assign(slice(state_variables, 4 * n, 4), state[n]);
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
    for (size_t i = 0; i < y.size(); ++i) y[i] = y[i] * factor * norm[i] * activate(Activation::silu, gate[i]);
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
