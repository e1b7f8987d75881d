// Weights in GPTQ's activation order reach a device with their columns sorted by group, and their inputs are gathered
// in the same order before each matmul.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "models/weight_store.h"
#include "ops/matmul.h"

namespace bitmill {

class Graph;

/// For each expert in turn, the input that each stored column takes. Empty if all are in their natural order. Throws
/// if quantized parts that share an input disagree.
std::vector<int32_t> column_orders(const WeightRecipe& recipe);

/// A copy of float weights, to go beside quantized ones that have this order.
OwnedMatrix with_columns_in(std::span<const int32_t> order, const Matrix& floats);

/// The op's input, after its norm.
Tensor normed_input(Graph& graph, const Matmul& op);

/// Emits the gathering of the op's input, and returns the op that then gives the same result. `orders` is i32
/// [experts, K].
Matmul with_gathered_input(Graph& graph, Matmul op, const Tensor& orders);

}  // namespace bitmill
