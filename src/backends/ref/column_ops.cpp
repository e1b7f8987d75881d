// The ops that go along the columns of a matmul's input.
#include "backends/ref/ref_ops.h"
#include "backends/ref/rows.h"

namespace bitmill::ref {
namespace {

int64_t expert_of_pair(const Tensor& ids, int64_t pair) {
  return ids ? int_at(ids, pair / ids.cols, pair % ids.cols) : 0;
}

}  // namespace

void execute(const GatherColumns& op, Fault& fault) {
  const InputPairs pairs(op.x, op.expert_ids);
  for (int64_t pair = 0; pair < pairs.count; ++pair) {
    const int64_t expert = expert_of_pair(op.expert_ids, pair);
    const Row x = load_row(op.x, pair / pairs.per_row);
    Row y(op.y.cols);
    for (int64_t i = 0; i < op.y.cols && fault.check(expert, op.order.rows); ++i) {
      if (const int64_t column = int_at(op.order, expert, i); fault.check(column, op.x.cols)) y[i] = x[column];
    }
    store_row(op.y, pair, y);
  }
}

void execute(const SumSquares& op, Fault& fault) {
  const InputPairs pairs(op.x, op.expert_ids);
  for (int64_t pair = 0; pair < pairs.count; ++pair) {
    const int64_t expert = expert_of_pair(op.expert_ids, pair);
    if (!fault.check(expert, op.sums.rows)) continue;
    const Row x = load_row(op.x, pair / pairs.per_row);
    Row sums = load_row(op.sums, expert);
    for (int64_t i = 0; i < op.x.cols; ++i) sums[i] += x[i] * x[i];
    store_row(op.sums, expert, sums);
    ++int_at(op.counts, 0, expert);
  }
}

}  // namespace bitmill::ref
