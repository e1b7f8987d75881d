// Mamba 2 in two launches: the scan, and then the gate and the norm, since a group spans many blocks.
//
// No element of the state depends on another, so a block takes 32 of a head's rows (elements of x) through a whole
// sequence, in f32 registers, and one sequence of a published model fills a GPU. A thread has four rows by a sixteenth
// of the columns. Decoding fetches the state while the kernels before still run. A prompt's tokens come in tiles
// through shared memory, each fetched during the one before. The arithmetic is the same either way, and so are the
// bits.
#include <algorithm>
#include <bit>
#include <numeric>

#include "gpu/kernels/common/math.h"
#include "gpu/kernels/common/tensor_ref.h"
#include "gpu/kernels/lower.h"
#include "gpu/kernels/mamba/sequence.h"
#include "ops/mamba.h"

namespace bitmill::gpu {
namespace {

constexpr int kRun = 4;        // a thread's rows, and the floats of its widest access
constexpr int kRowLanes = 16;  // that share those rows

struct ScanProblem {
  int head_dim = 0;
  int width = 0;
  int groups = 0;
  int state_dim = 0;
  TensorKind xbc;
  bool keeps_earlier = false;
  int tile = 1;  // tokens in shared memory

  auto operator<=>(const ScanProblem&) const = default;

  [[nodiscard]] int rows() const { return head_dim % 32 == 0 ? 32 : 16; }
  [[nodiscard]] int threads() const { return rows() / kRun * kRowLanes; }
  [[nodiscard]] int columns() const { return state_dim / kRowLanes; }  // of a thread
  [[nodiscard]] int blocks_a_sequence() const { return width / rows(); }
  /// The tokens whose outputs cross the lanes together, which leaves one with each lane.
  [[nodiscard]] int tokens_at_once() const { return keeps_earlier ? 1 : std::min(tile, kRowLanes / kRun); }
  /// As many as a thread can fetch ahead in 32 registers.
  [[nodiscard]] int largest_tile() const {
    return std::min(kRowLanes, static_cast<int>(std::bit_floor<unsigned>(32 * threads() / (2 * state_dim))));
  }
};

/// Of `count` values, lane l gets the sum over its row's lanes of value `l * count / kRowLanes`. A lane hands half of
/// its values to its partner at each step, and the order of a sum does not depend on `count`.
F32 sum_across_row(U32 lane, Vals<float> values) {
  for (int distance = kRowLanes / 2; distance > 0; distance /= 2) {
    const int half = static_cast<int>(values.size()) / 2;
    if (half == 0) {
      values[0] = values[0] + shuffle_xor(values[0], distance);
      continue;
    }
    const Bool upper = (lane & distance) != 0;
    for (int i = 0; i < half; ++i) {
      const F32 handed = shuffle_xor(select(upper, values[i], values[i + half]), distance);
      values[i] = select(upper, values[i + half], values[i]) + handed;
    }
    values.resize(half);
  }
  return values[0];
}

/// e^x. A head with a long memory multiplies thousands of these just below 1, where the bias of the GPU's own
/// exponential would add up, so there the series takes over.
F32 decay_of(F32 x) {
  F32 series = 1.0F / 120;
  for (const float coefficient : {1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) series = fma(series, x, coefficient);
  return select(x > -0.125F, series, exp(x));
}

/// The tokens in shared memory, and the next ones on their way there.
class TokenTile {
 public:
  TokenTile(KernelBuilder& k, const ScanProblem& p, U32 first_x, U32 end_row)
      : b_and_c(k.shared<float>(p.tile * 2 * p.state_dim)),
        written(k.shared<float>(p.tile * p.rows())),
        skipped(k.shared<float>(p.tile * p.rows())),
        decays(k.shared<float>(p.tile)),
        k_(k),
        p_(p),
        first_x_(first_x),
        end_row_(end_row),
        runs_(p.tile * 2 * p.state_dim / kRun),
        next_b_and_c_(k.variables<float>(ceil_div(runs_, k.threads()) * kRun)),
        next_x_(k.variables<float>(kRun)),
        next_step_(k.variable<float>()),
        decay_rate_(of_head("decay_rate")),
        step_bias_(of_head("step_bias")),
        skip_(of_head("skip")) {}

  /// Rows past the sequence's end repeat its last.
  void fetch(U32 first_row) const {
    const auto row_of = [&](U32 token) { return min(first_row + token, end_row_ - 1); };
    const TensorRef xbc(k_, "xbc", p_.xbc);
    const U32 first_b = first_x_ / (p_.width / p_.groups) * p_.state_dim + p_.width;
    for (int i = 0; i * k_.threads() < runs_; ++i) {
      const U32 element = min(k_.thread_index() + i * k_.threads(), runs_ - 1) * kRun;
      const U32 column = first_b + element / p_.state_dim % 2 * (p_.groups * p_.state_dim) + element % p_.state_dim;
      assign(slice(next_b_and_c_, i * kRun, kRun), (xbc.row(row_of(element / (2 * p_.state_dim))) + column).load(kRun));
    }
    const U32 row = row_of(min(own_token(), p_.tile - 1));
    assign(next_x_, (xbc.row(row) + (first_x_ + own_run())).load(kRun));
    next_step_.set((k_.global<float>("step") + mul_wide(row, k_.scalar<uint32_t>("step_stride")) + head()).load());
  }

  /// Stores what was fetched. A token past the end gets a step of zero, which leaves the state as it is.
  void publish(U32 first_row) const {
    for (int i = 0; i * k_.threads() < runs_; ++i) {
      const U32 run = k_.thread_index() + i * k_.threads();
      k_.when((i + 1) * k_.threads() <= runs_ ? Bool(true) : run < runs_,
              [&] { (b_and_c + run * kRun).store(read(slice(next_b_and_c_, i * kRun, kRun))); });
    }
    k_.when(p_.tile == kRowLanes ? Bool(true) : own_token() < p_.tile, [&] {
      const F32 step =
          select(first_row + own_token() < end_row_, activate(Activation::softplus, *next_step_ + step_bias_), 0.0F);
      const auto x_times = [&](F32 factor) {
        Vals<float> values = read(next_x_);
        for (F32& value : values) value = value * factor;
        return values;
      };
      (written + k_.thread_index() * kRun).store(x_times(step));
      (skipped + k_.thread_index() * kRun).store(x_times(skip_));
      k_.when(own_run() == 0, [&] { (decays + own_token()).store(decay_of(step * decay_rate_)); });
    });
  }

  Ptr<float> b_and_c;  // [token][B, then C]
  Ptr<float> written;  // [token][row]: x times the step
  Ptr<float> skipped;  // [token][row]: x times skip
  Ptr<float> decays;   // [token]

 private:
  [[nodiscard]] U32 head() const { return first_x_ / p_.head_dim; }
  [[nodiscard]] F32 of_head(const std::string& name) const { return (k_.constant<float>(name) + head()).load(); }
  // A thread brings one run of one token's x.
  [[nodiscard]] U32 own_token() const { return k_.thread_index() / (p_.rows() / kRun); }
  [[nodiscard]] U32 own_run() const { return k_.thread_index() % (p_.rows() / kRun) * kRun; }

  KernelBuilder& k_;
  const ScanProblem& p_;
  U32 first_x_;
  U32 end_row_;
  int runs_;  // of B and C in a tile
  Vars<float> next_b_and_c_;
  Vars<float> next_x_;
  Var<float> next_step_;
  F32 decay_rate_;
  F32 step_bias_;
  F32 skip_;
};

class SelectiveScan {
 public:
  SelectiveScan(KernelBuilder& k, const ScanProblem& p, const StatefulSequence& sequence, U32 first_x)
      : k_(k),
        p_(p),
        sequence_(sequence),
        first_x_(first_x),
        lane_(k.thread_index() % kRowLanes),
        own_row_(k.thread_index() / kRowLanes * kRun),
        tile_(k, p, first_x, sequence.end_row()),
        state_(k.variables<float>(p.columns() * kRun)) {}

  void run() const {
    assign(state_, sequence_.old_state(p_.columns() * kRun, [&](Ptr<float> from) {
      Vals<float> values;
      for (int column = 0; column < p_.columns(); ++column) {
        for (const F32& value : in_state(from, column).load(kRun)) values.push_back(value);
      }
      return values;
    }));
    k_.await_previous_kernel();
    tile_.fetch(sequence_.first_row());
    k_.loop(sequence_.first_row(), sequence_.end_row(), p_.tile, [&](U32 first_row) {
      tile_.publish(first_row);
      k_.sync_block();
      k_.when(first_row + p_.tile < sequence_.end_row(), [&] { tile_.fetch(first_row + p_.tile); });
      k_.loop(0, min(sequence_.end_row() - first_row, p_.tile), p_.tokens_at_once(),
              [&](U32 token) { advance(first_row, token); });
      k_.sync_block();
    });
    store_state(sequence_.new_state());
  }

 private:
  /// A block's share of a state lies as its threads load it: [column][thread][row].
  [[nodiscard]] Ptr<float> in_state(Ptr<float> state, int column) const {
    return state + (first_x_ * p_.state_dim + k_.thread_index() * kRun) + column * k_.threads() * kRun;
  }

  void store_state(Ptr<float> to) const {
    for (int column = 0; column < p_.columns(); ++column) {
      in_state(to, column).store(read(slice(state_, column * kRun, kRun)));
    }
  }

  /// The thread's columns of B or C, which lie across the lanes in interleaved runs.
  [[nodiscard]] Vals<float> own_columns(Ptr<float> all) const {
    const int run = std::gcd(p_.columns(), kRun);
    Vals<float> values;
    for (int column = 0; column < p_.columns(); column += run) {
      for (const F32& value : (all + lane_ * run + column * kRowLanes).load(run)) values.push_back(value);
    }
    return values;
  }

  void advance(U32 first_row, U32 first_token) const {
    Vals<float> state = read(state_);
    Vals<float> outputs;  // [token][row]
    for (int t = 0; t < p_.tokens_at_once(); ++t) {
      const Ptr<float> b_and_c = tile_.b_and_c + first_token * (2 * p_.state_dim) + t * 2 * p_.state_dim;
      const Vals<float> b = own_columns(b_and_c);
      const Vals<float> c = own_columns(b_and_c + p_.state_dim);
      const Vals<float> x = (tile_.written + (first_token * p_.rows() + own_row_) + t * p_.rows()).load(kRun);
      const F32 decay = (tile_.decays + first_token + t).load();
      Vals<float> sums(kRun);
      for (int i = 0; i < std::ssize(state); ++i) {
        state[i] = fma(x[i % kRun], b[i / kRun], state[i] * decay);
        sums[i % kRun] = fma(state[i], c[i / kRun], sums[i % kRun]);
      }
      outputs.insert(outputs.end(), sums.begin(), sums.end());
    }
    assign(state_, state);

    const int copies = kRowLanes / static_cast<int>(outputs.size());  // lanes that end with the same sum
    const F32 total = sum_across_row(lane_, outputs);
    const U32 token = first_token + lane_ / copies / kRun;
    const U32 row = own_row_ + lane_ / copies % kRun;
    const F32 output = total + (tile_.skipped + (token * p_.rows() + row)).load();
    const Ptr<float> y = k_.global<float>("y") + mul_wide(first_row + token, k_.scalar<uint32_t>("y_stride"));
    k_.when((lane_ % copies == 0) & (first_row + token < sequence_.end_row()),
            [&] { (y + (first_x_ + row)).store(output); });
    if (p_.keeps_earlier) sequence_.keep_state_after(first_row + first_token, [&](Ptr<float> to) { store_state(to); });
  }

  KernelBuilder& k_;
  const ScanProblem& p_;
  const StatefulSequence& sequence_;
  U32 first_x_;  // of the block, among all heads' rows
  U32 lane_;
  U32 own_row_;  // the thread's first, within the block
  TokenTile tile_;
  Vars<float> state_;  // [column][row]
};

Kernel mamba_scan(const ScanProblem& p, const Target& target) {
  KernelBuilder k("mamba_scan", target, {p.threads(), p.tile > 1 || p.state_dim > 128 ? 2 : 5});
  k.release_next_kernel();
  const StatefulSequence sequence(k, k.block_index() / p.blocks_a_sequence() + k.scalar<uint32_t>("first_sequence"));
  sequence.if_valid([&] { SelectiveScan(k, p, sequence, k.block_index() % p.blocks_a_sequence() * p.rows()).run(); });
  return k.finish();
}

struct GatedNormProblem {
  int groups = 0;
  int group_width = 0;
  TensorKind gate, y;

  auto operator<=>(const GatedNormProblem&) const = default;
};

/// A block takes one group of one row.
Kernel gated_group_norm(const GatedNormProblem& p, const Target& target) {
  KernelBuilder k("gated_group_norm", target, {std::min(256, round_up(p.group_width / kRun, kWarpSize))});
  k.release_next_kernel();
  const U32 row = k.block_index() / p.groups;
  const U32 first = k.block_index() % p.groups * p.group_width;
  const TensorRef y = TensorRef(k, "y", p.y).row(row) + first;
  const int runs = ceil_div(p.group_width, k.threads() * kRun);
  const auto start_of = [&](int run) { return (k.thread_index() + run * k.threads()) * kRun; };
  const auto column_of = [&](int run) { return min(start_of(run), p.group_width - kRun); };
  std::vector<Vals<float>> weights, values;
  for (int run = 0; run < runs; ++run)
    weights.push_back((k.constant<float>("norm") + (first + column_of(run))).load(kRun));
  k.await_previous_kernel();

  F32 squares = 0.0F;
  for (int run = 0; run < runs; ++run) {
    const Vals<float> gate = (TensorRef(k, "gate", p.gate).row(row) + (first + column_of(run))).load(kRun);
    Vals<float>& own = values.emplace_back((y + column_of(run)).load(kRun));
    for (int i = 0; i < kRun; ++i) own[i] = own[i] * activate(Activation::silu, gate[i]);
    squares = squares + select(start_of(run) < p.group_width, sum_of_squares(own), 0.0F);
  }
  const F32 factor = rsqrt(fma(block_sum(k, squares), 1 / static_cast<float>(p.group_width), k.scalar<float>("eps")));
  k.sync_warp();  // a lane with no run of its own has read another's
  for (int run = 0; run < runs; ++run) {
    for (int i = 0; i < kRun; ++i) values[run][i] = values[run][i] * factor * weights[run][i];
    k.when(start_of(run) < p.group_width, [&] { (y + column_of(run)).store(values[run]); });
  }
  return k.finish();
}

}  // namespace

void lower(const Mamba2& op, Plan& plan) {
  const MambaShape& s = op.shape;
  const Batch& batch = op.batch;
  Args args;
  args.tensor("xbc", op.xbc).tensor("gate", op.gate).tensor("step", op.step).tensor("y", op.y);
  args.tensor("decay_rate", op.decay_rate).tensor("step_bias", op.step_bias).tensor("skip", op.skip);
  args.tensor("norm", op.norm.weight).real("eps", op.norm.eps);
  StatefulSequence::pass(batch, op.states, args);

  ScanProblem scan{static_cast<int>(s.head_dim), static_cast<int>(s.width()), static_cast<int>(s.groups),
                   static_cast<int>(s.state_dim), op.xbc};
  const auto launch_scan = [&](int64_t first, int64_t end) {
    if (first == end) return;
    plan.launch(mamba_scan, scan, {(end - first) * scan.blocks_a_sequence()}, args.integer("first_sequence", first));
  };
  launch_scan(0, batch.single_rows);
  scan.keeps_earlier = keeps_earlier_states(batch);
  scan.tile = scan.largest_tile();
  launch_scan(batch.single_rows, batch.state_slots.rows);

  const GatedNormProblem norm{scan.groups, static_cast<int>(s.group_width()), op.gate, op.y};
  plan.launch(gated_group_norm, norm, {op.y.rows * s.groups}, std::move(args));
  plan.note_idle_blocks();  // these kernels leave the SMs' shared memory free
}

}  // namespace bitmill::gpu
