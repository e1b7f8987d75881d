// The ops on several residual streams, from the kernels of the row ops.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/cpu/cpu_ops.h"

namespace bitmill::cpu {
namespace {

Tensor stream_of(const Tensor& tensor, int64_t row, int64_t stream, int64_t width) {
  return tensor.row_range(row, 1).col_range(stream * width, width);
}

}  // namespace

void execute(const NormStreams& op, Context& context) {
  const int64_t width = op.x.cols / op.streams;
  context.for_each_row(op.x.rows * op.streams, width, [&](int64_t index, int /*thread*/) {
    const auto own = [&](const Tensor& t) { return stream_of(t, index / op.streams, index % op.streams, width); };
    if (op.y.data != op.x.data) context.kernels.convert(row_of(own(op.x), 0), row_of(own(op.y), 0), width);
    const RmsScale norm{stream_of(op.norm.weight, 0, index % op.streams, width), op.norm.eps};
    context.kernels.rms_scale(norm, static_cast<float*>(own(op.y).data), width);
  });
}

void execute(const MixStreams& op, Context& context) {
  const int64_t width = op.y.cols;
  context.for_each_row(op.x.rows, op.x.cols, [&](int64_t row, int /*thread*/) {
    const Tensor y = op.y.row_range(row, 1);
    for (int64_t stream = 0; stream < op.x.cols / width; ++stream) {
      const Elementwise step{.a = stream_of(op.gates, row, stream, width),
                             .b = stream_of(op.x, row, stream, width),
                             .c = stream > 0 ? y : Tensor(),
                             .y = y,
                             .activation = Activation::sigmoid};
      context.kernels.elementwise(step, 0, 0, width);
    }
  });
}

void execute(const WriteStreams& op, Context& context) {
  const int64_t streams = op.gates.cols;
  context.for_each_row(op.x.rows * streams, op.x.cols, [&](int64_t index, int /*thread*/) {
    const int64_t row = index / streams;
    const Tensor y = stream_of(op.y, row, index % streams, op.x.cols);
    const float scale = op.scale / (1 + std::exp(-element<float>(op.gates, row, index % streams)));
    const Elementwise step{.a = op.x.row_range(row, 1), .c = op.accumulate ? y : Tensor(), .y = y, .scale = scale};
    context.kernels.elementwise(step, 0, 0, y.cols);
  });
}

void execute(const MatchStreams& op, Context& context) {
  const int64_t streams = op.y.cols;
  const int64_t width = op.a.cols / streams;
  context.for_each_row(op.a.rows * streams, width, [&](int64_t index, int /*thread*/) {
    const float* a = &element<float>(op.a, index / streams, index % streams * width);
    const float* b = &element<float>(op.b, index / streams, index % streams * width);
    const double d = std::transform_reduce(a, a + width, b, 0.0) / std::sqrt(static_cast<double>(width));
    const double root = std::sqrt(std::max<double>(std::abs(d), MatchStreams::kLeastMatch));
    element<float>(op.y, index / streams, index % streams) = d == 0 ? 0 : static_cast<float>(std::copysign(root, d));
  });
}

}  // namespace bitmill::cpu
