// The ops in which each output element has its own inputs: the one elementwise formula, and gathering rows.
// The output is cut into runs of adjacent elements, numbered across rows, so that any shape keeps every thread busy.
#include <cmath>

#include "base/sizes.h"
#include "gpu/kernels/common/math.h"
#include "gpu/kernels/lower.h"
#include "gpu/kernels/matmul/packed.h"
#include "gpu/kernels/portable/row_sweep.h"
#include "ops/rows.h"

namespace bitmill::gpu {
namespace {

constexpr BlockShape kBlock{.threads = 256, .blocks_per_sm = 4};
constexpr int64_t kMostElements = int64_t{1} << 30;  // of one launch

constexpr int runs_per_thread(int run) { return run >= 4 ? 2 : 4; }

/// Stores `compute(row, column)` to each of this thread's runs of y, and to `next` if there is that. It loads for all
/// before it stores any.
void map_runs(KernelBuilder& k, TensorKind y, int run, const PackFormat& next,
              const std::function<Vals<float>(U32, U32)>& compute) {
  const U32 runs = k.scalar<uint32_t>("runs");
  const U32 per_row = k.scalar<uint32_t>("runs_per_row");
  const U32 first = k.block_index() * (k.threads() * runs_per_thread(run)) + k.thread_index();
  std::vector<std::function<void()>> stores;
  for (int i = 0; i < runs_per_thread(run); ++i) {
    const U32 index = first + i * k.threads();
    const U32 row = index / per_row;
    const U32 column = (index - row * per_row) * run;
    const Vals<float> values = k.values_if<float>(index < runs, run, [&] { return compute(row, column); });
    stores.emplace_back([=, &k] {
      k.when(index < runs, [&] { (TensorRef(k, "y", y).row(row) + column).store(values); });
      if (next) PackedRef(k, "next", next).store_runs(row, column, values, Vals<float>(run, 1.0F), index < runs);
    });
  }
  for (const auto& store : stores) store();
}

/// A part of the output, small enough that its runs have 32-bit numbers.
struct Slab {
  int64_t row, rows, column, columns;

  /// A single row is broadcast.
  [[nodiscard]] Tensor of(const Tensor& t) const {
    return t ? (t.rows == 1 ? t : t.row_range(row, rows)).col_range(column, columns) : t;
  }
};

template <class Problem>
void launch_slabs(Plan& plan, Generator<Problem> generator, const Problem& problem, const Tensor& y,
                  const std::function<Args(const Slab&)>& inputs) {
  const int64_t columns = std::min(y.cols, kMostElements);
  const int64_t rows = kMostElements / columns;
  for (int64_t row = 0; row < y.rows; row += rows) {
    for (int64_t column = 0; column < y.cols; column += columns) {
      const Slab slab{row, std::min(rows, y.rows - row), column, std::min(columns, y.cols - column)};
      const int64_t per_row = slab.columns / problem.run;
      const int64_t runs = slab.rows * per_row;
      plan.launch(generator, problem, {ceil_div(runs, kBlock.threads * runs_per_thread(problem.run))},
                  inputs(slab).tensor("y", slab.of(y)).integer("runs", runs).integer("runs_per_row", per_row));
    }
  }
}

struct ElementwiseProblem {
  int run = 1;
  TensorKind a, b, c, y;
  Activation activation = Activation::none;
  int a_repeat = 1;
  bool clamps = false;
  PackFormat next;

  auto operator<=>(const ElementwiseProblem&) const = default;
};

Kernel elementwise(const ElementwiseProblem& p, const Target& target) {
  KernelBuilder k("elementwise", target, kBlock);
  k.release_next_kernel();
  k.await_previous_kernel();
  map_runs(k, p.y, p.run, p.next, [&](U32 row, U32 column) {
    const auto input = [&](const char* name, TensorKind kind, float absent) {
      return kind ? (TensorRef(k, name, kind).row(row) + column).load(p.run) : Vals<float>(p.run, absent);
    };
    Vals<float> a = p.a_repeat == 1
                        ? input("a", p.a, 0)
                        : Vals<float>(p.run, (TensorRef(k, "a", p.a).row(row) + column / p.a_repeat).load());
    const Vals<float> b = input("b", p.b, 1);
    const Vals<float> c = input("c", p.c, 0);
    for (int i = 0; i < p.run; ++i) {
      a[i] = fma(activate(p.activation, a[i] * k.scalar<float>("input_scale")) * k.scalar<float>("scale"), b[i], c[i]);
      if (!p.clamps) continue;
      const F32 lowest = k.scalar<float>("lowest"), highest = k.scalar<float>("highest");
      a[i] = select(a[i] < lowest, lowest, select(a[i] > highest, highest, a[i]));  // which keeps a NaN
    }
    return a;
  });
  return k.finish();
}

struct GatherProblem {
  int run = 1;
  TensorKind x, y;

  auto operator<=>(const GatherProblem&) const = default;
};

Kernel gather_rows(const GatherProblem& p, const Target& target) {
  KernelBuilder k("gather_rows", target, kBlock);
  k.release_next_kernel();
  k.await_previous_kernel();
  map_runs(k, p.y, p.run, {}, [&](U32 row, U32 column) {
    const U32 id = (k.global<uint32_t>("ids") + row).load();
    const Bool known = id < k.scalar<uint32_t>("x_rows");
    k.when(~known & (column == 0), [&] { report_fault(k); });
    return k.values_if<float>(known, p.run, [&] { return (TensorRef(k, "x", p.x).row(id) + column).load(p.run); });
  });
  return k.finish();
}

}  // namespace

void lower(const Elementwise& op, Plan& plan) {
  const int run = widest_run({op.a_repeat == 1 ? op.a : Tensor(), op.b, op.c, op.y});
  ElementwiseProblem problem{run, op.a, op.b, op.c, op.y, op.activation, static_cast<int>(op.a_repeat)};
  problem.clamps = op.lowest > -INFINITY || op.highest < INFINITY;
  if (op.y.rows * op.y.cols <= kMostElements) problem.next = plain_fragments_for_next_op(op.y, plan);
  const Packed packed = pack_for_next_op(problem.next, plan);
  launch_slabs(plan, elementwise, problem, op.y, [&](const Slab& slab) {
    Args args;
    const Slab of_a{slab.row, slab.rows, slab.column / op.a_repeat, slab.columns / op.a_repeat};
    args.tensor("a", of_a.of(op.a)).tensor("b", slab.of(op.b)).tensor("c", slab.of(op.c));
    packed.pass(args, "next");
    args.real("lowest", op.lowest).real("highest", op.highest);
    return args.real("scale", op.scale).real("input_scale", op.input_scale);
  });
  if (problem.next) plan.note_idle_blocks();  // its blocks are small
}

void lower(const GatherRows& op, Plan& plan) {
  launch_slabs(plan, gather_rows, GatherProblem{widest_run({op.x, op.y}), op.x, op.y}, op.y, [&](const Slab& slab) {
    Args args;
    args.tensor("x", op.x.col_range(slab.column, slab.columns)).tensor("ids", op.ids.col_range(slab.row, slab.rows));
    return args.integer("x_rows", std::min(op.x.rows, int64_t{1} << 31));
  });
}

}  // namespace bitmill::gpu
