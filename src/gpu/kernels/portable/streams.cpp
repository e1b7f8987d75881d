// The ops on several residual streams. A sweep's row is one stream of one token, or for a mix the token's result.
#include "ops/streams.h"

#include <cmath>
#include <numeric>

#include "gpu/kernels/common/math.h"
#include "gpu/kernels/lower.h"
#include "gpu/kernels/portable/row_sweep.h"

namespace bitmill::gpu {
namespace {

struct StreamsProblem {
  RowShape shape;
  int streams = 0;
  TensorKind x, other, y;
  bool accumulate = false;

  auto operator<=>(const StreamsProblem&) const = default;
};

/// The stream of the operand `name` that the sweep's row stands for.
TensorRef own_stream(KernelBuilder& k, const StreamsProblem& p, const RowSweep& row, const char* name,
                     TensorKind kind) {
  return TensorRef(k, name, kind).row(row.index() / p.streams) + row.index() % p.streams * p.shape.width;
}

Kernel norm_streams(const StreamsProblem& p, const Target& target) {
  KernelBuilder k("norm_streams", target, p.shape.block());
  k.release_next_kernel();
  const RowSweep row(k, p.shape);
  const RowSweep::Values weights = row.remember([&](U32 start) {
    return row.load(TensorRef(k, "other", p.other, ir::Cache::constant) + row.index() % p.streams * p.shape.width,
                    start);
  });
  k.await_previous_kernel();
  const RowSweep::Values input =
      row.remember([&](U32 start) { return row.load(own_stream(k, p, row, "x", p.x), start); });
  const Var<float> squares = k.variable<float>();
  row.for_each_stretch([&](U32 start) { squares.add(sum_of_squares(input(start))); });
  const F32 scale = rsqrt(row.sum(*squares) / static_cast<float>(p.shape.width) + k.scalar<float>("number"));
  row.for_each_stretch([&](U32 start) {
    Vals<float> y = input(start);
    const Vals<float> gains = weights(start);
    for (size_t i = 0; i < y.size(); ++i) y[i] = y[i] * scale * gains[i];
    row.for_each_run(start, [&](U32 column, int first) {
      (own_stream(k, p, row, "y", p.y) + column).store(slice(y, first, p.shape.run));
    });
  });
  return k.finish();
}

Kernel match_streams(const StreamsProblem& p, const Target& target) {
  KernelBuilder k("match_streams", target, p.shape.block());
  k.release_next_kernel();
  const RowSweep row(k, p.shape);
  k.await_previous_kernel();
  const Var<float> products = k.variable<float>();
  row.for_each_stretch([&](U32 start) {
    row.for_each_run(start, [&](U32 column, int /*first*/) {
      const Vals<float> a = (own_stream(k, p, row, "x", p.x) + column).load(p.shape.run);
      const Vals<float> b = (own_stream(k, p, row, "other", p.other) + column).load(p.shape.run);
      for (int i = 0; i < p.shape.run; ++i) products.set(fma(a[i], b[i], *products));
    });
  });
  const F32 dot = row.sum(*products) / std::sqrt(static_cast<float>(p.shape.width));
  const F32 root = sqrt(max(abs(dot), MatchStreams::kLeastMatch));
  k.when((k.thread_index() % p.shape.threads == 0) & (row.index() < k.scalar<uint32_t>("rows")), [&] {
    (TensorRef(k, "y", p.y).row(row.index() / p.streams) + row.index() % p.streams)
        .store(select(dot > 0.0F, root, select(dot < 0.0F, -root, dot)));
  });
  return k.finish();
}

constexpr int kThreads = 128;

/// For the ops that reduce nothing: a thread has one run of one token, and goes through the streams.
void with_own_run(KernelBuilder& k, const StreamsProblem& p, const std::function<void(U32 row, U32 column)>& body) {
  k.release_next_kernel();
  k.await_previous_kernel();
  const U32 column = (k.block_index(1) * kThreads + k.thread_index()) * p.shape.run;
  k.when(column < p.shape.width, [&] { body(k.block_index(), column); });
}

Kernel mix_streams(const StreamsProblem& p, const Target& target) {
  KernelBuilder k("mix_streams", target, {kThreads});
  with_own_run(k, p, [&](U32 row, U32 column) {
    Vals<float> y(p.shape.run);
    for (int s = 0; s < p.streams; ++s) {
      const U32 at = column + s * p.shape.width;
      const Vals<float> x = (TensorRef(k, "x", p.x).row(row) + at).load(p.shape.run);
      const Vals<float> gates = (TensorRef(k, "other", p.other).row(row) + at).load(p.shape.run);
      for (int i = 0; i < p.shape.run; ++i) y[i] = fma(activate(Activation::sigmoid, gates[i]), x[i], y[i]);
    }
    (TensorRef(k, "y", p.y).row(row) + column).store(y);
  });
  return k.finish();
}

Kernel write_streams(const StreamsProblem& p, const Target& target) {
  KernelBuilder k("write_streams", target, {kThreads});
  with_own_run(k, p, [&](U32 row, U32 column) {
    const Vals<float> x = (TensorRef(k, "x", p.x).row(row) + column).load(p.shape.run);
    const auto stream = [&](int s) { return TensorRef(k, "y", p.y).row(row) + (column + s * p.shape.width); };
    std::vector<Vals<float>> results;
    for (int s = 0; s < p.streams; ++s) {
      const F32 gate = activate(Activation::sigmoid, (TensorRef(k, "other", p.other).row(row) + s).load());
      Vals<float>& y = results.emplace_back(p.accumulate ? stream(s).load(p.shape.run) : Vals<float>(p.shape.run));
      for (int i = 0; i < p.shape.run; ++i) y[i] = fma(gate * k.scalar<float>("number"), x[i], y[i]);
    }
    for (int s = 0; s < p.streams; ++s) stream(s).store(results[s]);
  });
  return k.finish();
}

struct StreamOperands {
  Tensor x, other, y;
  float number = 0;

  [[nodiscard]] Args args() const {
    return Args().tensor("x", x).tensor("other", other).tensor("y", y).real("number", number);
  }
  /// `vectors` are the operands that are moved in runs.
  [[nodiscard]] StreamsProblem problem(int64_t streams, int64_t width, std::initializer_list<Tensor> vectors) const {
    return {{width, static_cast<int>(std::gcd<int64_t>(widest_run(vectors), width))},
            static_cast<int>(streams),
            x,
            other,
            y};
  }
};

void launch_sweep(Generator<StreamsProblem> generator, const StreamsProblem& p, const StreamOperands& in, Plan& plan) {
  const int64_t rows = in.x.rows * p.streams;
  plan.launch(generator, p, p.shape.grid(rows), in.args().integer("rows", rows));
}

void launch_runs(Generator<StreamsProblem> generator, const StreamsProblem& p, const StreamOperands& in, Plan& plan) {
  plan.launch(generator, p, {in.x.rows, ceil_div(p.shape.width, kThreads * p.shape.run)}, in.args());
}

}  // namespace

void lower(const NormStreams& op, Plan& plan) {
  const StreamOperands in{op.x, op.norm.weight, op.y, op.norm.eps};
  launch_sweep(norm_streams, in.problem(op.streams, op.x.cols / op.streams, {in.x, in.other, in.y}), in, plan);
}

void lower(const MatchStreams& op, Plan& plan) {
  const StreamOperands in{op.a, op.b, op.y};
  launch_sweep(match_streams, in.problem(op.y.cols, op.a.cols / op.y.cols, {in.x, in.other}), in, plan);
}

void lower(const MixStreams& op, Plan& plan) {
  const StreamOperands in{op.x, op.gates, op.y};
  launch_runs(mix_streams, in.problem(op.x.cols / op.y.cols, op.y.cols, {in.x, in.other, in.y}), in, plan);
}

void lower(const WriteStreams& op, Plan& plan) {
  const StreamOperands in{op.x, op.gates, op.y, op.scale};
  StreamsProblem problem = in.problem(op.gates.cols, op.x.cols, {in.x, in.y});
  problem.accumulate = op.accumulate;
  launch_runs(write_streams, problem, in, plan);
}

}  // namespace bitmill::gpu
