#include "models/column_order.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "models/graph.h"
#include "quant/encode.h"

namespace bitmill {

std::vector<int32_t> column_orders(const WeightRecipe& recipe) {
  const auto is_sorted = [](const WeightPart& part) { return part.matrix.column_order != nullptr; };
  if (std::ranges::none_of(recipe.parts, is_sorted)) return {};
  const int64_t cols = recipe.parts[0].matrix.cols;
  const size_t per_expert = recipe.parts.size() / recipe.experts;
  std::vector<int32_t> orders(recipe.experts * cols);
  for (int64_t expert = 0; expert < recipe.experts; ++expert) {
    const auto parts = std::span(recipe.parts).subspan(expert * per_expert, per_expert);
    const auto order = std::span(orders).subspan(expert * cols, cols);
    const auto leader = std::ranges::find_if(parts, is_sorted);
    std::iota(order.begin(), order.end(), 0);
    if (leader == parts.end()) continue;
    std::copy_n(leader->matrix.column_order, cols, order.begin());
    for (const WeightPart& part : parts) {
      const bool can_follow = part.matrix.format->is_dense() && !part.transposed;
      if (is_sorted(part) ? std::equal(order.begin(), order.end(), part.matrix.column_order) : can_follow) continue;
      fail(ErrorKind::unsupported, "the layers that share its input have different g_idx, which is not supported");
    }
  }
  return orders;
}

OwnedMatrix with_columns_in(std::span<const int32_t> order, const Matrix& floats) {
  invariant(floats.format->is_dense() && floats.cols == std::ssize(order), "only floats can take another's order");
  OwnedMatrix result{floats, std::make_unique_for_overwrite<std::byte[]>(floats.bytes())};
  result.matrix.streams[0] = result.storage.get();
  const int64_t size = floats.format->block_bytes[0];
  std::byte* out = result.storage.get();
  for (int64_t row = 0; row < floats.rows; ++row) {
    const std::byte* from = floats.row_range(row, 1).streams[0];
    for (const int32_t column : order) out = std::copy_n(from + column * size, size, out);
  }
  return result;
}

Tensor normed_input(Graph& graph, const Matmul& op) {
  if (!op.norm) return op.x;
  const Tensor normed = graph.activation(op.x.rows, op.x.cols);
  graph.add(Norm{.x = op.x, .y = normed, .weight = op.norm.weight, .eps = op.norm.eps});
  return normed;
}

Matmul with_gathered_input(Graph& graph, Matmul op, const Tensor& orders) {
  const Tensor x = normed_input(graph, op);
  op.norm = {};
  op.x = graph.activation(InputPairs(x, op.expert_ids).count, x.cols);
  graph.add(GatherColumns{x, op.expert_ids, op.expert_ids ? orders : orders.row_range(op.w.expert, 1), op.x});
  return op;
}

}  // namespace bitmill
