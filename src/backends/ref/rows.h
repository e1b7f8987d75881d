// Rows of tensors as f64, and the formulas that several ops share.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "ops/attention.h"
#include "ops/rows.h"

namespace bitmill::ref {

using Row = std::vector<double>;

Row load_row(const Tensor& tensor, int64_t row);
/// Like `load_row`, but a tensor of one row is broadcast, and an absent one is `cols` copies of `if_absent`.
Row load_row_or(const Tensor& tensor, int64_t row, int64_t cols, double if_absent);
void store_row(const Tensor& tensor, int64_t row, std::span<const double> values);

inline int32_t& int_at(const Tensor& tensor, int64_t row, int64_t col) {
  return static_cast<int32_t*>(tensor.data)[row * tensor.stride + col];
}

double dot(std::span<const double> a, std::span<const float> b);
double activate(Activation activation, double x);
void softmax(std::span<double> x);
/// Each does nothing if its step is absent.
void rms_scale(std::span<double> x, const RmsScale& norm);
void rotate(std::span<double> head, const Rotation& rotation, const std::function<int32_t(int64_t)>& position);

/// Calls `body` for each index, on several threads if `cost`, the multiplications of one call, makes that worthwhile.
void for_each_index(int64_t count, int64_t cost, const std::function<void(int64_t)>& body);

}  // namespace bitmill::ref
