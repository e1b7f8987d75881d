// Weights in their file layout times a few rows, in f32. A block takes a tile of a few weight rows by a few rows of x,
// and its threads share out K: each decodes one unit of every weight row, and uses each activation for all of them.
#include <bit>
#include <optional>

#include "base/sizes.h"
#include "gpu/kernels/common/chain.h"
#include "gpu/kernels/common/math.h"
#include "gpu/kernels/common/tensor_ref.h"
#include "gpu/kernels/matmul/epilogue.h"
#include "gpu/kernels/portable/file_matmul.h"
#include "gpu/kernels/weights/file_unit.h"

namespace bitmill::gpu {
namespace {

constexpr int64_t kInvariantRows = 32;  // what a batch-invariant op is tuned for, since the order of its sums is fixed
struct MatvecProblem {
  FileLayout layout;
  TensorKind x, norm;
  Epilogue epilogue;
  bool routed = false;
  bool mixed = false;

  int weight_rows = 1;  // of a tile; if gated, half are gate rows and half up rows
  int x_rows = 1;
  int threads = kWarpSize;
  int unroll = 1;  // units of each weight row that a thread loads at once
  bool in_chain = false;

  auto operator<=>(const MatvecProblem&) const = default;

  [[nodiscard]] int outputs() const { return epilogue.gated ? weight_rows / 2 : weight_rows; }
};

/// Lane l gets the sum over the warp of value `l % count`, a power of two. A lane hands half of its values to its
/// partner at each step, so this takes about one shuffle a value and not five.
F32 warp_sums(KernelBuilder& k, Vals<float> values) {
  const int count = static_cast<int>(values.size());
  for (int half = count / 2; half > 0; half /= 2) {
    const Bool upper = (k.lane() & half) != 0;
    for (int i = 0; i < half; ++i) {
      const F32 handed = shuffle_xor(select(upper, values[i], values[i + half]), half);
      values[i] = select(upper, values[i + half], values[i]) + handed;
    }
  }
  return warp_sum(values[0], {kWarpSize / count, count});
}

/// Sums of up to 32 values over a block. They can be read after a barrier.
class BlockSums {
 public:
  BlockSums(KernelBuilder& k, const Vals<float>& values)
      : warps_(k.warps()), count_(static_cast<int>(values.size())), slots_(k.shared<float>(warps_ * count_)) {
    const F32 total = warp_sums(k, values);
    k.when(k.lane() < count_, [&] { (slots_ + k.warp() * count_ + k.lane()).store(total); });
  }

  F32 operator[](U32 index) const {
    Vals<float> parts;
    for (int w = 0; w < warps_; ++w) parts.push_back((slots_ + index + w * count_).load());
    return sum(parts);
  }

 private:
  int warps_;
  int count_;
  Ptr<float> slots_;
};

class Matvec {
 public:
  Matvec(KernelBuilder& k, const MatvecProblem& p) : k_(k), p_(p), outputs_(k.scalar<uint32_t>("outputs")) {
    // Neighbouring blocks have the same weights, which L2 then serves. A tile that would cross the last output moves
    // back, so that its rows are always a fixed distance apart.
    const U32 groups = k.scalar<uint32_t>("row_groups");
    const U32 tile = k.block_index() / groups;
    first_row_ = (k.block_index() - tile * groups) * p.x_rows;
    own_output_ = tile * p.outputs();
    first_output_ = min(own_output_, outputs_ - p.outputs());
  }

  void run() const {
    const F32 result = p_.routed ? routed_result() : plain_result();
    const U32 row = first_row_ + my_row();
    const U32 output = first_output_ + my_output();
    k_.when(has_result() & (row < k_.scalar<uint32_t>("rows")) & (output >= own_output_) & (own_output_ < outputs_),
            [&] {
              const TensorRef y = TensorRef(k_, "y", p_.epilogue.y).row(row) + output;
              y.store(p_.epilogue.accumulate ? y.load() + result : result);
            });
  }

 private:
  /// What a thread reads of the constants for one unit's columns.
  struct Step {
    Bool real;
    U32 column;
    std::vector<Decoder> units;
    Vals<float> norm;
  };

  // The first threads end with one of the tile's results each.
  [[nodiscard]] Bool has_result() const { return k_.thread_index() < p_.outputs() * p_.x_rows; }
  [[nodiscard]] U32 my_row() const { return k_.thread_index() / p_.outputs(); }
  [[nodiscard]] U32 my_output() const { return k_.thread_index() % p_.outputs(); }

  [[nodiscard]] std::vector<RowStreams> weight_rows(U32 expert) const {
    const U64 first = mul_wide(expert, outputs_ * (p_.epilogue.gated ? 2 : 1)) + convert<uint64_t>(first_output_);
    std::vector<RowStreams> rows(p_.weight_rows);
    for (int r = 0; r < p_.weight_rows; ++r) {
      for (int s = 0; s < kMaxStreams; ++s) {
        const int64_t row_bytes = p_.layout.format->row_bytes(s, p_.layout.cols);
        const U64 base = r < p_.outputs() ? first : first + convert<uint64_t>(outputs_);
        rows[r][s] = k_.constant<uint8_t>("w" + std::to_string(s)) + base * row_bytes + r % p_.outputs() * row_bytes;
      }
    }
    return rows;
  }

  [[nodiscard]] std::vector<Step> load_steps(const std::vector<RowStreams>& rows, U32 start) const {
    const FileLayout& layout = p_.layout;
    const int64_t last_turn = (layout.units() - 1) % (p_.threads * p_.unroll) + 1;
    const U32 part = k_.thread_index() % layout.units_per_block();
    const DecodeContext context(k_, *layout.format);
    std::vector<Step> steps;
    for (int i = 0; i < p_.unroll; ++i) {
      const bool always = (i + 1) * p_.threads <= last_turn;
      const U32 unit = start + k_.thread_index() + i * p_.threads;
      const U32 block = (always ? unit : min(unit, U32(layout.units() - 1))) / layout.units_per_block();
      Step step{always ? Bool(true) : unit < layout.units(), block * layout.block + layout.first_column(part)};
      for (const RowStreams& row : rows) step.units.push_back(load_unit(layout, row, block, part, context));
      if (p_.norm)
        step.norm = load_unit_columns(layout, TensorRef(k_, "norm", p_.norm, ir::Cache::constant) + step.column);
      steps.push_back(std::move(step));
    }
    return steps;
  }

  void multiply(Step& step, const std::vector<TensorRef>& x, const Vars<float>& dots,
                const Vars<float>& squares) const {
    for (int m = 0; m < p_.x_rows; ++m) {
      Vals<float> values = load_unit_columns(p_.layout, x[m] + step.column);
      if (p_.norm) {
        squares[m].add(sum_of_squares(values));
        for (size_t i = 0; i < values.size(); ++i) values[i] = values[i] * step.norm[i];
      }
      for (int r = 0; r < p_.weight_rows; ++r) {
        const Var<float>& total = dots[m * p_.weight_rows + r];
        total.set(step.units[r].add_dot(*total, p_.layout.unit_columns(), values));
      }
    }
  }

  /// The tile of one expert, through the activation. `before_x` runs once, between the first weights and x if it can.
  [[nodiscard]] F32 product(U32 expert, const std::vector<TensorRef>& x, const KernelBuilder::Body& before_x) const {
    const std::vector<RowStreams> rows = weight_rows(expert);
    const Vars<float> dots = k_.variables<float>(p_.weight_rows * p_.x_rows);
    const Vars<float> squares = k_.variables<float>(p_.x_rows);
    const OutputBias bias = p_.epilogue.load_bias(k_, first_output_ + my_output(), expert);
    const bool one_turn = p_.layout.units() <= p_.threads * p_.unroll;
    if (!one_turn) before_x();
    k_.loop(0, p_.layout.units(), p_.threads * p_.unroll, [&](U32 start) {
      std::vector<Step> steps = load_steps(rows, start);
      if (one_turn) before_x();
      for (Step& step : steps) k_.when(step.real, [&] { multiply(step, x, dots, squares); });
    });

    const BlockSums dot(k_, read(dots));
    const std::optional<BlockSums> square = p_.norm ? std::optional(BlockSums(k_, read(squares))) : std::nullopt;
    k_.sync_block();
    return k_.values_if<float>(has_result(), 1, [&] {
      F32 scale = k_.scalar<float>("scale");
      if (square) {
        const float share = 1 / static_cast<float>(p_.layout.cols);
        scale = scale * rsqrt(fma((*square)[my_row()], share, k_.scalar<float>("eps")));
      }
      const U32 index = my_row() * p_.weight_rows + my_output();
      const F32 up = p_.epilogue.gated ? dot[index + p_.outputs()] * scale : 0.0F;
      return Vals<float>{p_.epilogue.apply(dot[index] * scale, up, bias)};
    })[0];
  }

  [[nodiscard]] F32 plain_result() const {
    std::vector<TensorRef> x;
    for (int m = 0; m < p_.x_rows; ++m) {
      x.push_back(TensorRef(k_, "x", p_.x).row(min(first_row_ + m, k_.scalar<uint32_t>("rows") - 1)));
    }
    return product(0, x, [&] { k_.await_previous_kernel(); });
  }

  /// A row of y is one pair, or the mix of a token's pairs.
  [[nodiscard]] F32 routed_result() const {
    const U32 slots = k_.scalar<uint32_t>("slots");
    const U32 token = p_.mixed ? first_row_ : first_row_ / slots;
    const auto entry = [&](const std::string& name, U32 slot) {
      return (k_.global<uint32_t>(name) + k_.scalar<uint64_t>(name + "_stride") * convert<uint64_t>(token) + slot)
          .load();
    };
    const auto pair = [&](U32 slot) {
      const U32 id = entry("ids", slot);
      const Bool known = id < k_.scalar<uint32_t>("experts");
      k_.when(~known & (k_.thread_index() == 0) & (own_output_ == 0), [&] { report_fault(k_); });
      const U32 row = select(k_.scalar<uint32_t>("x_per_pair") != 0, token * slots + slot, token);
      return select(known, product(select(known, id, 0), {TensorRef(k_, "x", p_.x).row(row)}, [] {}), 0.0F);
    };
    k_.await_previous_kernel();
    if (!p_.mixed) return pair(first_row_ - token * slots);
    const Var<float> total = k_.variable<float>();
    k_.loop(slots, [&](U32 slot) {
      const F32 mix = bitcast<float>(entry("mix", slot));
      const F32 result = pair(slot);
      total.set(fma(mix, result, *total));
      k_.sync_block();
    });
    return *total;
  }

  KernelBuilder& k_;
  const MatvecProblem& p_;
  U32 outputs_;
  U32 first_row_;     // of y
  U32 first_output_;  // that the tile computes
  U32 own_output_;    // the first that it stores
};

Kernel file_matvec(const MatvecProblem& p, const Target& target) {
  constexpr int kThreadsPerSm = 512;  // leaves each 128 registers
  KernelBuilder k("file_matvec", target, {.threads = p.threads, .blocks_per_sm = kThreadsPerSm / p.threads});
  k.release_next_kernel();
  Matvec(k, p).run();
  if (p.in_chain) claim_half_of_sm(k);
  return k.finish();
}

int64_t tile_count(const MatvecProblem& p, int64_t outputs, int64_t rows) {
  return ceil_div(outputs, p.outputs()) * ceil_div(rows, p.x_rows);
}

void choose_tile(MatvecProblem& p, int64_t outputs, int64_t rows, int sm_count) {
  constexpr int kWeightRegisters = 48;
  const int registers = p.layout.unit_registers();
  const int fewest_rows = p.epilogue.gated ? 2 : 1;
  const int most_x_rows = p.layout.format->is_dense() ? 8 : 4;
  p.x_rows = p.routed ? 1 : static_cast<int>(std::bit_ceil<uint64_t>(std::min<int64_t>(rows, most_x_rows)));
  p.weight_rows = std::min(8, kWarpSize / p.x_rows);
  while (p.weight_rows > fewest_rows &&
         (p.outputs() > outputs ||
          p.weight_rows * registers > kWeightRegisters / (p.x_rows > 1 && most_x_rows == 4 ? 2 : 1))) {
    p.weight_rows /= 2;
  }
  // A small problem is spread over the SMs. Only the loads of x wait for the previous kernel, so x shrinks first.
  while (2 * tile_count(p, outputs, rows) <= sm_count && p.weight_rows * p.x_rows > fewest_rows) {
    (p.x_rows > 1 && 2 * p.x_rows > p.weight_rows ? p.x_rows : p.weight_rows) /= 2;
  }
  const int64_t tiles = tile_count(p, outputs, rows);
  const int64_t units = p.layout.units();
  const int64_t steps = ceil_div(units, tiles < 8 * sm_count ? 256 : 128);
  p.threads = static_cast<int>(round_up(ceil_div(units, steps), kWarpSize));
  const int per_step = p.weight_rows * registers + (p.norm ? p.layout.unit_weights() : 0);
  const int64_t most_unroll =
      std::clamp(std::min(kWeightRegisters / per_step, 64 / (p.x_rows * p.layout.unit_weights())), 1, 4);
  p.unroll = static_cast<int>(ceil_div(steps, ceil_div(steps, most_unroll)));
}

}  // namespace

int64_t most_file_matvec_rows(const Matrix& matrix, const Target& target) {
  if (matrix.format->code.encoding != Encoding::f32) return 16;
  const bool tiles_fill_the_chip = matrix.rows >= 16 * target.sm_count;
  if (tiles_fill_the_chip) return 8;
  // Few long rows, as a router has, would take the other kernel three launches.
  const bool is_small = matrix.cols >= 1024 && matrix.rows * matrix.cols <= 1 << 18;
  return is_small ? 128 : 32;
}

void lower_file_matvec(const Matmul& op, const FileWeights& weights, Plan& plan) {
  const Matrix& w = weights.first;
  MatvecProblem p{.layout = FileLayout(w),
                  .x = op.x,
                  .norm = op.norm.weight,
                  .epilogue = {op, weights.gated},
                  .routed = static_cast<bool>(op.expert_ids),
                  .mixed = static_cast<bool>(op.expert_mix)};
  const int sm_count = plan.target().sm_count;
  choose_tile(p, op.y.cols, op.batch_invariant ? kInvariantRows : op.y.rows, sm_count);
  p.in_chain = tile_count(p, op.y.cols, op.y.rows) <= sm_count;

  Args args;
  for (int s = 0; s < kMaxStreams; ++s) args.pointer("w" + std::to_string(s), w.streams[s]);
  args.real("scale", w.scale).integer("experts", weights.experts).integer("outputs", op.y.cols);
  args.tensor("x", op.x).tensor("y", op.y).tensor("norm", op.norm.weight).real("eps", op.norm.eps);
  args.tensor("ids", op.expert_ids).tensor("mix", op.expert_mix).integer("slots", op.expert_ids.cols);
  Epilogue::pass(op, args);
  args.integer("x_per_pair", op.x.rows != op.expert_ids.rows ? 1 : 0);
  args.integer("rows", op.y.rows).integer("row_groups", ceil_div(op.y.rows, p.x_rows));
  plan.launch(file_matvec, p, {p.in_chain ? sm_count : tile_count(p, op.y.cols, op.y.rows)}, args);
}

}  // namespace bitmill::gpu
