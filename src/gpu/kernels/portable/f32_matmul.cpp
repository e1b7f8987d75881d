// True f32 matmul for many rows. Both operands go to shared memory as they lie, K along a row, through a ring of
// asynchronous copies; a thread reads four values of K at a time and keeps up to 8x8 sums. Where large tiles would
// leave SMs idle, a block's warps share out K instead of the tile, and then several blocks do, as for a router.
#include <array>

#include "base/sizes.h"
#include "gpu/kernels/common/chain.h"
#include "gpu/kernels/common/math.h"
#include "gpu/kernels/common/tensor_ref.h"
#include "gpu/kernels/lower.h"
#include "gpu/kernels/matmul/pack.h"
#include "gpu/kernels/portable/file_matmul.h"
#include "gpu/lang/async.h"
#include "ops/matmul.h"

namespace bitmill::gpu {
namespace {

constexpr int kLanesM = 4;
constexpr int kLanesN = 8;
constexpr int kChunk = 4;  // floats in one copy or shared load

constexpr int kMostRanges = 8;
constexpr int64_t kAddingCost = 30'000'000;  // of the launch that adds the ranges' sums, in Tiling's unit

struct Tiling {
  int thread_m, thread_n;
  int warps_m, warps_n, splits;
  int depth;  // of K in one stage
  int cost;   // of one multiply-add, in percent

  auto operator<=>(const Tiling&) const = default;

  [[nodiscard]] int m() const { return thread_m * kLanesM * warps_m; }
  [[nodiscard]] int n() const { return thread_n * kLanesN * warps_n; }
  [[nodiscard]] int threads() const { return warps_m * warps_n * splits * kWarpSize; }
  /// The padding puts the same chunk of eight successive rows in different banks.
  [[nodiscard]] int pitch() const { return depth + kChunk; }
  [[nodiscard]] int stage_floats() const { return (m() + n()) * pitch(); }
};

constexpr std::array kTilings{Tiling{8, 8, 4, 2, 1, 16, 100}, Tiling{8, 8, 2, 1, 4, 64, 110},
                              Tiling{8, 8, 1, 1, 8, 64, 120}, Tiling{8, 4, 1, 1, 8, 64, 140},
                              Tiling{4, 4, 1, 1, 8, 128, 180}};

struct GemmProblem {
  Tiling tiling;
  int64_t cols = 0;  // of the range of K that a block takes; the grid's y counts the ranges
  TensorKind x, w;
  Epilogue epilogue;
  bool one_wave = false;  // there is an SM for each block

  auto operator<=>(const GemmProblem&) const = default;

  [[nodiscard]] int outputs() const { return epilogue.gated ? tiling.n() / 2 : tiling.n(); }
};

/// Copies one operand's rows of a stage, with zeros past the end of K.
class StageLoader {
 public:
  /// `source_row` says which of the tensor's rows each of the tile's `rows` is.
  StageLoader(KernelBuilder& k, const GemmProblem& p, const TensorRef& tensor, TensorKind kind, int rows,
              const std::function<U32(U32)>& source_row)
      : p_(p), asynchronous_(kind.aligned && p.cols % kChunk == 0) {
    const int per_row = p.tiling.depth / kChunk;
    const U32 row = k.thread_index() / per_row;
    column_ = k.thread_index() % per_row * kChunk;
    place_ = row * p.tiling.pitch() + column_;
    row_step_ = k.threads() / per_row;
    for (int r = 0; r < rows; r += row_step_)
      sources_.push_back(tensor.row(source_row(row + r)) + k.block_index(1) * p.cols);
  }

  void load(Ptr<float> stage, U32 start) const {
    const U32 column = start + column_;
    const Bool inside = p_.cols % p_.tiling.depth == 0 ? Bool(true) : column < p_.cols;
    for (int i = 0; i < std::ssize(sources_); ++i) {
      const Ptr<float> to = stage + place_ + i * row_step_ * p_.tiling.pitch();
      if (asynchronous_) {
        copy_async(to.as<uint8_t>(), (sources_[i] + select(inside, column, 0)).bytes(), inside);
      } else {
        to.store(sources_[i].load_within(column, kChunk, p_.cols));
      }
    }
  }

 private:
  const GemmProblem& p_;
  bool asynchronous_;
  int row_step_;
  U32 column_;
  U32 place_;
  std::vector<TensorRef> sources_;
};

/// `a` and `b` are the thread's first rows in a stage, at its warp's part of K. The loop is not unrolled, because ptxas
/// would then finish one column after another, with all of `a` in registers.
void multiply_stage(KernelBuilder& k, const Tiling& t, Ptr<float> a, Ptr<float> b, const Vars<float>& totals) {
  k.loop(0, t.depth / t.splits, kChunk, [&](U32 depth) {
    Vals<float> sums = read(totals);
    std::vector<Vals<float>> rows(t.thread_m);
    for (int i = 0; i < t.thread_m; ++i) rows[i] = (a + depth + i * kLanesM * t.pitch()).load(kChunk);
    for (int j = 0; j < t.thread_n; ++j) {
      const Vals<float> column = (b + depth + j * kLanesN * t.pitch()).load(kChunk);
      for (int c = 0; c < kChunk; ++c) {
        for (int i = 0; i < t.thread_m; ++i) {
          sums[i * t.thread_n + j] = fma(rows[i][c], column[c], sums[i * t.thread_n + j]);
        }
      }
    }
    assign(totals, sums);
  });
}

/// Adds up the splits' tiles of sums, which lie one after another in shared memory, and finishes them.
void store_tile(KernelBuilder& k, const GemmProblem& p, Ptr<float> sums, int pitch, U32 first_row, U32 first_output) {
  const Tiling& t = p.tiling;
  const U32 column = k.thread_index() % p.outputs();
  const U32 output = first_output + column;
  k.when(output < k.scalar<uint32_t>("outputs"), [&] {
    const OutputBias bias = p.epilogue.load_bias(k, output);
    const U32 rows = min(k.scalar<uint32_t>("rows") - first_row, U32(t.m()));
    k.loop(k.thread_index() / p.outputs(), rows, k.threads() / p.outputs(), [&](U32 row) {
      const auto total = [&](int offset) {
        Vals<float> parts;
        for (int s = 0; s < t.splits; ++s)
          parts.push_back((sums + row * pitch + column + (s * t.m() * pitch + offset)).load());
        return sum(parts) * k.scalar<float>("scale");
      };
      const F32 result = p.epilogue.apply(total(0), p.epilogue.gated ? total(p.outputs()) : 0.0F, bias);
      const TensorRef y =
          TensorRef(k, "y", p.epilogue.y).row((first_row + row) * k.block_count(1) + k.block_index(1)) + output;
      y.store(p.epilogue.accumulate ? y.load() + result : result);
    });
  });
}

Kernel f32_matmul(const GemmProblem& p, const Target& target) {
  const Tiling& t = p.tiling;
  const bool copies_only = p.x.aligned && p.w.aligned && p.cols % kChunk == 0;  // plain loads take more registers
  KernelBuilder k("f32_matmul", target,
                  {.threads = t.threads(), .blocks_per_sm = t.splits == 1 && copies_only ? 2 : 1});
  k.release_next_kernel();
  const int stages = std::min(4, chain_shared_bytes(target) / (4 * t.stage_floats()));
  const int sums_pitch = t.n() + kLanesN;
  const Ptr<float> memory = k.shared<float>(std::max(stages * t.stage_floats(), t.splits * t.m() * sums_pitch));

  const U32 rows = k.scalar<uint32_t>("rows");
  const U32 outputs = k.scalar<uint32_t>("outputs");
  const U32 first_row = k.block_index() % ceil_div(rows, t.m()) * t.m();
  const U32 first_output = k.block_index() / ceil_div(rows, t.m()) * p.outputs();
  // Rows past the end wrap round: if they all repeated the last, every block would queue for the same lines of L2.
  const StageLoader x(k, p, {k, "x", p.x}, p.x, t.m(), [&](U32 r) { return (first_row + r) % rows; });
  const StageLoader w(k, p, {k, "w", p.w, ir::Cache::constant}, p.w, t.n(), [&](U32 r) {
    return p.epilogue.gated ? min(first_output + r % p.outputs(), outputs - 1) + r / p.outputs() * outputs
                            : min(first_output + r, outputs - 1);
  });
  const auto stage = [&](U32 step) { return memory + step % stages * t.stage_floats(); };
  const int64_t steps = ceil_div(p.cols, t.depth);
  const auto fetch = [&](U32 step) {
    k.when(step < steps, [&] {
      x.load(stage(step), step * t.depth);
      w.load(stage(step) + t.m() * t.pitch(), step * t.depth);
    });
    commit_copies(k);
  };

  // A 16-byte shared load costs half if every lane has the same address as lane ^ 1, or every lane as lane ^ 2.
  const U32 lane_m = (k.lane() >> 1 & 1) | (k.lane() >> 3 & 2);
  const U32 lane_n = (k.lane() & 1) | (k.lane() >> 1 & 6);
  const U32 row = k.warp() % t.warps_m * (t.thread_m * kLanesM) + lane_m;
  const U32 column = k.warp() / t.warps_m % t.warps_n * (t.thread_n * kLanesN) + lane_n;
  const U32 split = t.splits == 1 ? 0 : k.warp() / (t.warps_m * t.warps_n);
  const U32 a = row * t.pitch() + split * (t.depth / t.splits);
  const U32 b = (column + t.m()) * t.pitch() + split * (t.depth / t.splits);
  const Vars<float> sums = k.variables<float>(t.thread_m * t.thread_n);

  k.await_previous_kernel();
  k.loop(stages - 1, fetch);
  k.loop(steps, [&](U32 step) {
    await_copies(k, stages - 2);
    k.sync_block();
    fetch(step + (stages - 1));
    multiply_stage(k, t, stage(step) + a, stage(step) + b, sums);
  });

  k.sync_block();
  const Ptr<float> mine = memory + (split * t.m() + row) * sums_pitch + column;
  for (int i = 0; i < t.thread_m; ++i) {
    for (int j = 0; j < t.thread_n; ++j)
      (mine + (i * kLanesM * sums_pitch + j * kLanesN)).store(*sums[i * t.thread_n + j]);
  }
  k.sync_block();
  store_tile(k, p, memory, sums_pitch, first_row, first_output);
  // A dependent launch would put two blocks on each SM that is free first, and none on the last.
  if (p.one_wave && target.is_hopper()) k.shared<uint8_t>(target.shared_bytes_per_block - k.shared_bytes(), 1);
  return k.finish();
}

/// x as f32 with aligned rows, normalised if the op asks.
Tensor prepare_x(const Matmul& op, Plan& plan) {
  if (!op.norm && op.x.dtype == DType::f32 && TensorKind(op.x).aligned) return op.x;
  const Tensor x = plan.scratch_tensor(DType::f32, op.x.rows, round_up(op.x.cols, kChunk)).col_range(0, op.x.cols);
  if (op.norm) {
    lower(Norm{.x = op.x, .y = x, .weight = op.norm.weight, .eps = op.norm.eps}, plan);
  } else {
    lower(Elementwise{.a = op.x, .y = x}, plan);
  }
  return x;
}

}  // namespace

void lower_f32_matmul(const Matmul& op, const FileWeights& weights, Plan& plan) {
  const Matrix& matrix = weights.first;
  // Nothing says that a caller's f32 weights lie on four bytes, and only the other kernel can read them otherwise.
  if (std::bit_cast<uintptr_t>(matrix.streams[0]) % 4 != 0) return lower_file_matvec(op, weights, plan);
  const Tensor w{const_cast<std::byte*>(matrix.streams[0]), DType::f32, matrix.rows, matrix.cols};
  const Tensor x = prepare_x(op, plan);

  const int sm_count = plan.target().sm_count;
  const auto tiles = [&](const Tiling& t) { return ceil_div(x.rows, t.m()) * ceil_div(matrix.rows, t.n()); };
  const auto ranges_of = [&](const Tiling& t) {
    int ranges = weights.gated ? 1 : kMostRanges;
    while (ranges > 1 && (ranges * tiles(t) > sm_count || matrix.cols % (ranges * t.depth) != 0)) ranges /= 2;
    return ranges;
  };
  const Tiling tiling = std::ranges::min(kTilings, {}, [&](const Tiling& t) {
    const int ranges = ranges_of(t);
    return ceil_div(tiles(t), sm_count) * t.m() * t.n() * t.cost * (matrix.cols / ranges) +
           (ranges > 1 ? kAddingCost : 0);
  });
  const int ranges = ranges_of(tiling);
  const Matmul own = ranges > 1 ? Matmul{.y = allocate_terms(x.rows * ranges, op.y.cols, plan)} : op;
  const GemmProblem problem{.tiling = tiling,
                            .cols = matrix.cols / ranges,
                            .x = x,
                            .w = w,
                            .epilogue = {own, weights.gated},
                            .one_wave = tiles(tiling) <= sm_count};
  Args args;
  args.tensor("x", x).tensor("w", w).tensor("y", own.y).real("scale", matrix.scale);
  Epilogue::pass(own, args);
  plan.launch(f32_matmul, problem, {tiles(tiling), ranges}, args.integer("rows", x.rows).integer("outputs", op.y.cols));
  if (ranges > 1) lower_sum(Rows(own.y, op, false), {}, false, plan);
}

}  // namespace bitmill::gpu
