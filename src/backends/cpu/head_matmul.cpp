// A product with a matrix for each head, as one matmul for each.
#include "backends/cpu/cpu_ops.h"

namespace bitmill::cpu {
namespace {

Matmul matmul_of_head(const HeadMatmul& op, int64_t head) {
  const int64_t heads = op.w.weights->shape().experts;
  const auto rows_of = [&](const Tensor& t) {
    return Tensor{t.row_range(head, 1).data, t.dtype, t.rows / heads, t.cols, t.stride * heads};
  };
  return {.x = rows_of(op.x), .w = {op.w.weights, head}, .y = rows_of(op.y), .batch_invariant = op.batch_invariant};
}

}  // namespace

ScratchSize scratch_size(const HeadMatmul& op) { return scratch_size(matmul_of_head(op, 0)); }

void execute(const HeadMatmul& op, Context& context) {
  for (int64_t head = 0; head < op.w.weights->shape().experts; ++head) execute(matmul_of_head(op, head), context);
}

}  // namespace bitmill::cpu
