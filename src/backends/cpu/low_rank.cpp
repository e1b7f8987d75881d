// Works on a stretch of columns at a time, whose share of an adapter stays in the cache from row to row.
#include <algorithm>
#include <array>

#include "backends/cpu/cpu_ops.h"

namespace bitmill::cpu {
namespace {

constexpr int64_t kStretch = 256;
using Stretch = std::array<float, kStretch>;

void add_scaled(float* __restrict to, const float* __restrict from, float factor, int64_t count) {
  constexpr int64_t kRun = 16;  // of a fixed length, so that the compiler vectorises it
  int64_t i = 0;
  for (; i + kRun <= count; i += kRun) {
    for (int64_t j = 0; j < kRun; ++j) to[i + j] += factor * from[i + j];
  }
  for (; i < count; ++i) to[i] += factor * from[i];
}

/// The row's sums from column `first` on, with the bias and the adapter's share.
Tensor adapted_sums(const LowRank& op, int64_t row, int64_t adapter, int64_t first, int64_t count, Stretch& out) {
  std::copy_n(&element<float>(op.sums, row, first), count, out.data());
  if (op.bias)
    add_scaled(out.data(), &element<float>(first < op.y.cols ? op.bias : op.up_bias, 0, first % op.y.cols), 1, count);
  for (int64_t part = 0; adapter >= 0 && part < op.parts(); ++part) {
    const int64_t begin = std::max<int64_t>(first, part > 0 ? op.part_ends[part - 1] : 0);
    const int64_t end = std::min<int64_t>(first + count, op.part_ends[part]);
    for (int64_t r = 0; begin < end && r < op.rank; ++r) {
      const float factor = element<float>(op.reduced, row, (part * op.count() + adapter) * op.rank + r);
      add_scaled(&out[begin - first], &element<float>(op.expansion, adapter * op.rank + r, begin), factor, end - begin);
    }
  }
  return {out.data(), DType::f32, 1, count};
}

}  // namespace

void execute(const LowRank& op, Context& context) {
  const int64_t stretches = ceil_div(op.y.cols, kStretch);
  context.for_each_row(stretches * op.y.rows, kStretch * op.rank, [&](int64_t index, int /*thread*/) {
    const int64_t row = index % op.y.rows;
    const int64_t first = index / op.y.rows * kStretch;
    const int64_t count = std::min(kStretch, op.y.cols - first);
    int64_t adapter = element<int32_t>(op.adapters, 0, row);
    if (adapter >= 0 && !context.check(adapter, op.count())) adapter = -1;
    Stretch gate, up;
    const Tensor y = op.y.row_range(row, 1).col_range(first, count);
    const Elementwise finish{.a = adapted_sums(op, row, adapter, first, count, gate),
                             .b = op.gated ? adapted_sums(op, row, adapter, op.y.cols + first, count, up) : Tensor(),
                             .c = op.accumulate ? y : Tensor(),
                             .y = y,
                             .activation = op.activation};
    context.kernels.elementwise(finish, 0, 0, count);
  });
}

}  // namespace bitmill::cpu
