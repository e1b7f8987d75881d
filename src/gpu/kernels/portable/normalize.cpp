// RMSNorm, LayerNorm and softmax. Nothing is written until a thread has read it for the last time, so
// an output may be an input.
#include "gpu/kernels/common/math.h"
#include "gpu/kernels/lower.h"
#include "gpu/kernels/portable/row_sweep.h"
#include "ops/rows.h"

namespace bitmill::gpu {
namespace {

struct NormProblem {
  RowShape shape;
  TensorKind x, y, weight, bias, addend, addend_scale, sum;
  bool centered = false;

  auto operator<=>(const NormProblem&) const = default;
};

Kernel norm(const NormProblem& p, const Target& target) {
  KernelBuilder k(p.centered ? "layer_norm" : "rms_norm", target, p.shape.block());
  k.release_next_kernel();
  const RowSweep row(k, p.shape);
  const auto operand = [&](const char* name, TensorKind kind) { return TensorRef(k, name, kind).row(row.index()); };
  k.await_previous_kernel();

  // Where the registers allow, the weights are fetched beside x. A decode step finds them in no cache.
  const bool holds_weights =
      p.weight && p.shape.fits_registers() && p.shape.runs * p.shape.run <= 16 && !p.addend_scale;
  const Vals<float> held = holds_weights ? row.load({k, "weight", p.weight}, 0) : Vals<float>();
  const RowSweep::Values input = row.remember([&](U32 start) {
    Vals<float> s = row.load(operand("x", p.x), start);
    if (!p.addend) return s;
    const Vals<float> addend = row.load(operand("addend", p.addend), start);
    const Vals<float> scale =
        p.addend_scale ? row.load({k, "addend_scale", p.addend_scale}, start) : Vals<float>(s.size(), 1.0F);
    for (size_t i = 0; i < s.size(); ++i) s[i] = fma(addend[i], scale[i], s[i]);
    return s;
  });
  const auto store_sum = [&](U32 start, const Vals<float>& s) {
    if (!p.sum) return;
    row.for_each_run(
        start, [&](U32 column, int first) { (operand("sum", p.sum) + column).store(slice(s, first, p.shape.run)); });
  };
  if (p.shape.fits_registers()) store_sum(0, input(0));
  const auto average = [&](const std::function<F32(U32)>& term) {
    const Var<float> total = k.variable<float>();
    row.for_each_stretch([&](U32 start) { total.add(term(start)); });
    return row.sum(*total) / static_cast<float>(p.shape.width);
  };
  const F32 mean = p.centered ? average([&](U32 start) { return sum(input(start)); }) : 0.0F;
  const auto center = [&](Vals<float> s) {
    for (F32& v : s) v = p.centered ? v - mean : v;
    return s;
  };
  const F32 variance = average(
      [&](U32 start) { return sum_of_squares(p.centered ? row.clip(start, center(input(start))) : input(start)); });
  const F32 scale = rsqrt(variance + k.scalar<float>("eps"));

  row.for_each_stretch([&](U32 start) {
    const Vals<float> s = input(start);
    if (!p.shape.fits_registers()) store_sum(start, s);
    row.for_each_run(start, [&](U32 column, int first) {
      const int run = p.shape.run;
      const auto vector = [&](const char* name, TensorKind kind, float absent) {
        return kind ? (TensorRef(k, name, kind) + column).load(run) : Vals<float>(run, absent);
      };
      const Vals<float> weight = holds_weights ? slice(held, first, run) : vector("weight", p.weight, 1);
      const Vals<float> bias = vector("bias", p.bias, 0);
      Vals<float> y = center(slice(s, first, run));
      for (int i = 0; i < run; ++i) y[i] = fma(y[i] * scale, weight[i], bias[i]);
      (operand("y", p.y) + column).store(y);
    });
  });
  return k.finish();
}

struct SoftmaxProblem {
  RowShape shape;
  TensorKind x, y;

  auto operator<=>(const SoftmaxProblem&) const = default;
};

Kernel softmax(const SoftmaxProblem& p, const Target& target) {
  KernelBuilder k("softmax", target, p.shape.block());
  k.release_next_kernel();
  const RowSweep row(k, p.shape);
  const TensorRef x = TensorRef(k, "x", p.x).row(row.index());
  const TensorRef y = TensorRef(k, "y", p.y).row(row.index());
  k.await_previous_kernel();
  const RowSweep::Values input = row.remember([&](U32 start) { return row.load(x, start, -kInfinity); });
  const auto exp_below = [](Vals<float> values, F32 top, F32 factor) {
    for (F32& v : values) v = exp(v - top) * factor;
    return values;
  };

  // Each thread sums relative to its own largest value so far, so one sweep gives both. It starts finite, because a
  // thread may see nothing but minus infinity.
  const Var<float> top = k.variable<float>(std::numeric_limits<float>::lowest());
  const Var<float> total = k.variable<float>();
  row.for_each_stretch([&](U32 start) {
    const Vals<float> values = input(start);
    const F32 new_top = max(*top, maximum(values));
    total.set(fma(*total, exp(*top - new_top), sum(exp_below(values, new_top, 1.0F))));
    top.set(new_top);
  });
  const F32 row_top = row.max(*top);
  const F32 factor = reciprocal(row.sum(*total * exp(*top - row_top)));

  row.for_each_stretch([&](U32 start) {
    const Vals<float> values = input(start);
    row.for_each_run(start, [&](U32 column, int first) {
      (y + column).store(exp_below(slice(values, first, p.shape.run), row_top, factor));
    });
  });
  return k.finish();
}

}  // namespace

void lower(const Norm& op, Plan& plan) {
  const RowShape shape(op.x.cols, widest_run({op.x, op.y, op.addend, op.sum}));
  Args args;
  args.tensor("x", op.x).tensor("y", op.y).tensor("weight", op.weight).tensor("bias", op.bias).real("eps", op.eps);
  args.tensor("addend", op.addend).tensor("addend_scale", op.addend_scale).tensor("sum", op.sum);
  plan.launch(norm, NormProblem{shape, op.x, op.y, op.weight, op.bias, op.addend, op.addend_scale, op.sum, op.centered},
              shape.grid(op.x.rows), args.integer("rows", op.x.rows));
}

void lower(const Softmax& op, Plan& plan) {
  const RowShape shape(op.x.cols, widest_run({op.x, op.y}));
  plan.launch(softmax, SoftmaxProblem{shape, op.x, op.y}, shape.grid(op.x.rows),
              Args().tensor("x", op.x).tensor("y", op.y).integer("rows", op.x.rows));
}

}  // namespace bitmill::gpu
