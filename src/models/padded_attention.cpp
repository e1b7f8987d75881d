#include "models/padded_attention.h"

#include <cmath>
#include <vector>

namespace bitmill {

bool PaddedAttention::supports(int64_t hidden, int64_t heads) {
  return hidden % (4 * heads) == 0 && hidden / heads <= 512;
}

PaddedAttention::PaddedAttention(WeightStore& weights, int64_t hidden, int64_t heads, bool causal)
    : heads_(heads),
      dim_(hidden / heads),
      causal_(causal),
      zeros_(weights.add(std::vector<float>(round_up(dim_, 16) - dim_))) {}

void PaddedAttention::turn_by_two_axes(WeightStore& weights, double base, bool second_first) {
  const int64_t quarter = dim_ / 4;
  std::vector<float> frequencies;
  std::vector<int32_t> axes;
  for (int64_t pair = 0; pair < 2 * quarter; ++pair) {
    frequencies.push_back(
        static_cast<float>(std::pow(base, -static_cast<double>(pair % quarter) / static_cast<double>(quarter))));
    axes.push_back((pair < quarter) == second_first ? 1 : 0);
  }
  frequencies_ = weights.add(frequencies);
  axes_ = add_rotary_axes(weights, axes);
}

Tensor PaddedAttention::emit(Graph& graph, const Tensor& qkv, std::optional<float> scale) const {
  const int64_t wide = dim_ + zeros_.size;
  const int64_t width = heads_ * wide;
  const Tensor inputs = zeros_ ? graph.activation(qkv.rows, 3 * width) : qkv;
  if (zeros_) {
    graph.add(Elementwise{.a = in_rows_of(qkv, dim_), .y = in_rows_of(inputs, wide).col_range(0, dim_)});
    graph.add(Elementwise{.a = graph[zeros_], .y = in_rows_of(inputs, wide).col_range(dim_, zeros_.size)});
  }
  const Tensor attended = graph.activation(qkv.rows, width);
  Attention op{.q = inputs.col_range(0, width),
               .k = inputs.col_range(width, width),
               .v = inputs.col_range(2 * width, width),
               .y = attended,
               .cache = graph.step().caches[0],
               .batch = graph.step().batch,
               .scale = scale.value_or(1 / std::sqrt(static_cast<float>(dim_))),
               .rotation = {graph[frequencies_]},
               .variant = {.causal = causal_}};
  op.rotary_axes = as_integers(graph[axes_]);
  graph.add(op);
  if (!zeros_) return attended;
  const Tensor result = graph.activation(qkv.rows, heads_ * dim_);
  graph.add(Elementwise{.a = in_rows_of(attended, wide).col_range(0, dim_), .y = in_rows_of(result, dim_)});
  return result;
}

Branch PaddedAttention::between(const Linear& qkv, const Linear& output) const {
  const auto both = [attention = *this, qkv, output](Graph& g, const Tensor& x, const Destination& out) {
    const Tensor projected = g.activation(x.rows, qkv.outputs);
    g.add(Matmul{.x = x, .w = g[qkv.weight], .y = projected, .bias = g[qkv.bias]});
    const Tensor attended = attention.emit(g, projected);
    g.add(
        Matmul{.x = attended, .w = g[output.weight], .y = out.y, .bias = g[output.bias], .accumulate = out.accumulate});
  };
  return {both, Reach::writes_cache};
}

}  // namespace bitmill
