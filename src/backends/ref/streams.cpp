// The ops on several residual streams.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/ref/ref_ops.h"
#include "backends/ref/rows.h"

namespace bitmill::ref {

void execute(const NormStreams& op) {
  const int64_t width = op.x.cols / op.streams;
  for (int64_t row = 0; row < op.x.rows; ++row) {
    Row x = load_row(op.x, row);
    for (int64_t first = 0; first < op.x.cols; first += width) {
      rms_scale(std::span(x).subspan(first, width), {op.norm.weight.col_range(first, width), op.norm.eps});
    }
    store_row(op.y, row, x);
  }
}

void execute(const MixStreams& op) {
  for (int64_t row = 0; row < op.x.rows; ++row) {
    const Row x = load_row(op.x, row);
    const Row gates = load_row(op.gates, row);
    Row y(op.y.cols);
    for (int64_t i = 0; i < op.x.cols; ++i) y[i % op.y.cols] += activate(Activation::sigmoid, gates[i]) * x[i];
    store_row(op.y, row, y);
  }
}

void execute(const WriteStreams& op) {
  for (int64_t row = 0; row < op.x.rows; ++row) {
    const Row x = load_row(op.x, row);
    const Row gates = load_row(op.gates, row);
    Row y = op.accumulate ? load_row(op.y, row) : Row(op.y.cols);
    for (int64_t i = 0; i < op.y.cols; ++i) {
      y[i] += op.scale * activate(Activation::sigmoid, gates[i / op.x.cols]) * x[i % op.x.cols];
    }
    store_row(op.y, row, y);
  }
}

void execute(const MatchStreams& op) {
  const int64_t width = op.a.cols / op.y.cols;
  for (int64_t row = 0; row < op.a.rows; ++row) {
    const Row a = load_row(op.a, row);
    const Row b = load_row(op.b, row);
    Row y(op.y.cols);
    for (int64_t i = 0; i < op.a.cols; ++i) y[i / width] += a[i] * b[i] / std::sqrt(static_cast<double>(width));
    for (double& d : y) {
      if (d != 0) d = std::copysign(std::sqrt(std::max<double>(std::abs(d), MatchStreams::kLeastMatch)), d);
    }
    store_row(op.y, row, y);
  }
}

}  // namespace bitmill::ref
