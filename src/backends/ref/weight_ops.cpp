// The ops that read weights.
#include <algorithm>
#include <array>
#include <limits>

#include "backends/ref/ref_ops.h"
#include "backends/ref/ref_weights.h"
#include "backends/ref/rows.h"

namespace bitmill::ref {
namespace {

const RefWeights& weights_of(const WeightView& view) { return dynamic_cast<const RefWeights&>(*view.weights); }

/// One row of x that meets one expert. Without expert ids, every row is a pair.
struct Pair {
  const Row* x;
  Row* result;
};

void multiply(const Matmul& op, int64_t expert, std::span<const Pair> pairs) {
  const RefWeights& w = weights_of(op.w);
  const WeightShape& shape = w.shape();
  const int64_t bias_row = op.expert_ids ? expert : 0;
  const Row bias = load_row_or(op.bias, bias_row, shape.outputs(), 0);
  const Row up_bias = load_row_or(op.up_bias, bias_row, shape.outputs(), 0);
  const double limit = op.clamp ? op.clamp.limit : std::numeric_limits<double>::infinity();
  const double up_offset = op.clamp ? op.clamp.up_offset : 0;
  for_each_index(shape.outputs(), std::ssize(pairs) * shape.cols, [&](int64_t n) {
    std::vector<float> scratch;
    const std::span<const float> row = w.row(expert, n, scratch);
    for (const Pair& pair : pairs) {
      (*pair.result)[n] = activate(op.activation, std::min(dot(*pair.x, row) + bias[n], limit));
    }
    if (!shape.gated) return;
    const std::span<const float> up = w.row(expert, shape.outputs() + n, scratch);
    for (const Pair& pair : pairs) {
      (*pair.result)[n] *= std::clamp(dot(*pair.x, up) + up_bias[n], -limit, limit) + up_offset;
    }
  });
}

}  // namespace

void execute(const Matmul& op, Fault& fault) {
  const WeightShape& shape = op.w.weights->shape();
  std::vector<Row> x(op.x.rows);
  for (int64_t i = 0; i < op.x.rows; ++i) rms_scale(x[i] = load_row(op.x, i), op.norm);

  const int64_t slots = op.expert_ids ? op.expert_ids.cols : 1;
  const int64_t pairs = op.expert_ids ? op.expert_ids.rows * slots : op.x.rows;
  std::vector<Row> results(pairs, Row(shape.outputs()));
  std::vector<std::vector<Pair>> by_expert(shape.experts);
  for (int64_t i = 0; i < pairs; ++i) {
    const int64_t expert = op.expert_ids ? int_at(op.expert_ids, i / slots, i % slots) : op.w.expert;
    if (fault.check(expert, shape.experts)) {
      by_expert[expert].push_back({&x[op.x.rows == pairs ? i : i / slots], &results[i]});
    }
  }
  for (int64_t expert = 0; expert < shape.experts; ++expert) {
    if (!by_expert[expert].empty()) multiply(op, expert, by_expert[expert]);
  }

  for (int64_t i = 0; i < op.y.rows; ++i) {
    Row y = op.accumulate ? load_row(op.y, i) : Row(op.y.cols);
    const Row mix = load_row_or(op.expert_mix, i, 1, 1);
    for (size_t j = 0; j < mix.size(); ++j) {
      for (int64_t n = 0; n < op.y.cols; ++n) y[n] += mix[j] * results[i * mix.size() + j][n];
    }
    store_row(op.y, i, y);
  }
}

void execute(const HeadMatmul& op) {
  const int64_t heads = op.w.weights->shape().experts;
  for (int64_t i = 0; i < op.x.rows; ++i) {
    const Row x = load_row(op.x, i);
    Row y(op.y.cols);
    multiply({.w = op.w}, i % heads, std::array{Pair{&x, &y}});
    store_row(op.y, i, y);
  }
}

void execute(const Embed& op, Fault& fault) {
  const RefWeights& table = weights_of(op.table);
  std::vector<float> scratch;
  for (int64_t i = 0; i < op.y.rows; ++i) {
    int64_t id = op.ids ? int_at(op.ids, 0, i) : i;
    if (id < 0 && op.earlier && -1 - id < op.earlier.cols) id = int_at(op.earlier, 0, -1 - id);
    Row y(op.y.cols);
    if (fault.check(id, table.shape().rows)) {
      const std::span<const float> row = table.row(op.table.expert, id, scratch);
      for (int64_t k = 0; k < op.y.cols; ++k) y[k] = double{op.scale} * row[k];
    }
    store_row(op.y, i, y);
  }
}

}  // namespace bitmill::ref
