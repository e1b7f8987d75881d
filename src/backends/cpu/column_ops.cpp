// The ops that go along the columns of a matmul's input.
#include <algorithm>

#include "backends/cpu/cpu_ops.h"

namespace bitmill::cpu {
namespace {

int64_t expert_of_pair(const Tensor& ids, int64_t pair) {
  return ids ? element<int32_t>(ids, pair / ids.cols, pair % ids.cols) : 0;
}

}  // namespace

void execute(const GatherColumns& op, Context& context) {
  const InputPairs pairs(op.x, op.expert_ids);
  const int64_t cols = op.x.cols;
  context.for_each_row(pairs.count, cols, [&](int64_t pair, int /*thread*/) {
    const int64_t expert = expert_of_pair(op.expert_ids, pair);
    if (!context.check(expert, op.order.rows)) return clear(row_of(op.y, pair), cols);
    const int32_t* order = &element<int32_t>(op.order, expert, 0);
    const float* x = &element<float>(op.x, pair / pairs.per_row, 0);
    float* y = &element<float>(op.y, pair, 0);
    for (int64_t i = 0; i < cols; ++i) y[i] = context.check(order[i], cols) ? x[order[i]] : 0;
  });
}

// A task takes some columns of every pair, so the order of each sum does not depend on the threads.
void execute(const SumSquares& op, Context& context) {
  constexpr int64_t kTaskCols = 256;
  const InputPairs pairs(op.x, op.expert_ids);
  context.pool.run(ceil_div(op.x.cols, kTaskCols), [&](int64_t task, int /*thread*/) {
    const int64_t first = task * kTaskCols;
    const int64_t cols = std::min(kTaskCols, op.x.cols - first);
    for (int64_t pair = 0; pair < pairs.count; ++pair) {
      const int64_t expert = expert_of_pair(op.expert_ids, pair);
      if (!context.check(expert, op.sums.rows)) continue;
      const float* x = &element<float>(op.x, pair / pairs.per_row, first);
      float* sums = &element<float>(op.sums, expert, first);
      for (int64_t i = 0; i < cols; ++i) sums[i] += x[i] * x[i];
      if (task == 0) ++element<int32_t>(op.counts, 0, expert);
    }
  });
}

}  // namespace bitmill::cpu
