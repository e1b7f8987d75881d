#include "gpu/kernels/matmul/terms.h"

namespace bitmill::gpu {

Vals<float> RowSource::load(KernelBuilder& k, U32 row, U32 column, bool inside) const {
  // A run past the end reads the last one where it can: with no branch, all of a thread's loads are in flight at once.
  const bool whole_runs = cols % kRun == 0;
  const U32 at = inside ? column : min(column, round_up(cols, kRun) - kRun);
  const auto load_run = [&](const TensorRef& from) {
    return whole_runs ? (from + at).load(kRun) : from.load_within(at, kRun, cols);
  };
  const auto add_terms = [&](const std::function<Vals<float>(const TensorRef&)>& load_term) {
    const Ptr<float> mix = k.global<float>("mix") + mul_wide(row, k.scalar<uint32_t>("mix_stride"));
    Vals<float> sums(kRun);
    for (int term = 0; term < terms; ++term) {
      const Vals<float> values = load_term(TensorRef(k, "x", x).row(row * terms).row(term));
      const F32 weight = mixed ? (mix + term).load() : 1.0F;
      for (int i = 0; i < kRun; ++i) sums[i] = mixed ? fma(values[i], weight, sums[i]) : sums[i] + values[i];
    }
    return sums;
  };
  const auto half_of_tile = [&](int half) {
    return add_terms([&](const TensorRef& term) { return (term + (at / 8 * 16 + at % 8) + 8 * half).load(kRun); });
  };

  Vals<float> values;
  if (terms == 0) {
    values = load_run(TensorRef(k, "x", x).row(row));
  } else {
    const Vals<float> old = epilogue.accumulate ? load_run(TensorRef(k, "y", epilogue.y).row(row)) : Vals<float>(kRun);
    values = epilogue.gated ? half_of_tile(0) : add_terms(load_run);
    const Vals<float> up = epilogue.gated ? half_of_tile(1) : values;
    for (int i = 0; i < kRun; ++i) {
      values[i] = epilogue.apply(values[i], up[i], epilogue.load_bias(k, min(at + i, cols - 1))) + old[i];
    }
  }
  for (int i = 0; !inside && i < kRun; ++i) values[i] = select(column + i < cols, values[i], F32(0.0F));
  return values;
}

void RowSource::store(KernelBuilder& k, U32 row, U32 column, const Vals<float>& values) const {
  if (terms > 0) TensorRef(k, "y", epilogue.y).row(row).store_within(column, values, cols);
}

Rows::Rows(const Tensor& x) : source{static_cast<int>(x.cols), x}, count(x.rows) { args.tensor("x", x); }

Rows::Rows(const Tensor& terms, const Matmul& op, bool gated)
    : source{static_cast<int>(op.y.cols),
             terms,
             static_cast<int>(terms.rows / op.y.rows),
             bool(op.expert_mix),
             {op, gated}},
      count(op.y.rows) {
  args.tensor("x", terms).tensor("y", op.y).tensor("mix", op.expert_mix);
  Epilogue::pass(op, args);
}

Tensor allocate_terms(int64_t rows, int64_t cols, Plan& plan) {
  return plan.scratch_tensor(DType::f32, rows, round_up<int64_t>(cols, kRun)).col_range(0, cols);
}

}  // namespace bitmill::gpu
