#include "backends/ref/ref_ops.h"
#include "backends/ref/rows.h"

namespace bitmill::ref {

void execute(const LowRank& op, Fault& fault) {
  for (int64_t row = 0; row < op.y.rows; ++row) {
    Row sums = load_row(op.sums, row);
    const Row bias = load_row_or(op.bias, 0, op.y.cols, 0);
    const Row up_bias = load_row_or(op.gated && op.bias ? op.up_bias : Tensor(), 0, op.y.cols, 0);
    const Row reduced = load_row(op.reduced, row);
    const int64_t adapter = int_at(op.adapters, 0, row);
    const int64_t rank = adapter >= 0 && fault.check(adapter, op.count()) ? op.rank : 0;
    for (int64_t r = 0; r < rank; ++r) {
      const Row expansion = load_row(op.expansion, adapter * rank + r);
      for (int64_t col = 0, part = 0; col < op.sums.cols; ++col) {
        if (col == op.part_ends[part]) ++part;
        sums[col] += reduced[(part * op.count() + adapter) * rank + r] * expansion[col];
      }
    }
    Row y = op.accumulate ? load_row(op.y, row) : Row(op.y.cols);
    for (int64_t col = 0; col < op.y.cols; ++col) {
      y[col] += activate(op.activation, sums[col] + bias[col]) * (op.gated ? sums[op.y.cols + col] + up_bias[col] : 1);
    }
    store_row(op.y, row, y);
  }
}

}  // namespace bitmill::ref
