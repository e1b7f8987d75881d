#include "backends/ref/rows.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <numeric>

#include "base/half.h"
#include "base/parallel.h"

namespace bitmill::ref {

Row load_row(const Tensor& tensor, int64_t row) {
  const void* data = tensor.row_range(row, 1).data;
  if (tensor.dtype == DType::f32) {
    const auto* floats = static_cast<const float*>(data);
    return {floats, floats + tensor.cols};
  }
  Row values(tensor.cols);
  std::ranges::transform(std::span(static_cast<const uint16_t*>(data), tensor.cols), values.begin(),
                         tensor.dtype == DType::f16 ? f16_to_float : bf16_to_float);
  return values;
}

Row load_row_or(const Tensor& tensor, int64_t row, int64_t cols, double if_absent) {
  return tensor ? load_row(tensor, tensor.rows == 1 ? 0 : row) : Row(cols, if_absent);
}

void store_row(const Tensor& tensor, int64_t row, std::span<const double> values) {
  void* data = tensor.row_range(row, 1).data;
  for (int64_t i = 0; i < tensor.cols; ++i) {
    const auto value = static_cast<float>(values[i]);
    if (tensor.dtype == DType::f32) {
      static_cast<float*>(data)[i] = value;
    } else {
      static_cast<uint16_t*>(data)[i] = tensor.dtype == DType::f16 ? float_to_f16(value) : float_to_bf16(value);
    }
  }
}

double dot(std::span<const double> a, std::span<const float> b) {
  std::array<double, 4> sums{};  // Independent sums hide the latency of an addition.
  size_t i = 0;
  for (; i + 4 <= a.size(); i += 4) {
    sums[0] += a[i] * b[i];
    sums[1] += a[i + 1] * b[i + 1];
    sums[2] += a[i + 2] * b[i + 2];
    sums[3] += a[i + 3] * b[i + 3];
  }
  double total = sums[0] + sums[1] + sums[2] + sums[3];
  for (; i < a.size(); ++i) total += a[i] * b[i];
  return total;
}

double activate(Activation activation, double x) {
  using std::numbers::pi;
  switch (activation) {
    case Activation::silu: return x / (1 + std::exp(-x));
    case Activation::gelu_erf: return x / 2 * std::erfc(-x / std::numbers::sqrt2);
    case Activation::gelu_tanh: return x / 2 * (1 + std::tanh(std::sqrt(2 / pi) * (x + 0.044715 * x * x * x)));
    case Activation::sigmoid: return 1 / (1 + std::exp(-x));
    case Activation::tanh: return std::tanh(x);
    case Activation::gelu_sigmoid: return x / (1 + std::exp(-1.702 * x));
    case Activation::relu: return std::max(x, 0.0);
    case Activation::relu_squared: return x < 0 ? 0 : x * x;
    case Activation::softplus: return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x)));
    case Activation::none: break;
  }
  return x;
}

void softmax(std::span<double> x) {
  const double top = std::ranges::max(x);
  for (double& value : x) value = std::exp(value - top);
  const double total = std::accumulate(x.begin(), x.end(), 0.0);
  for (double& value : x) value /= total;
}

void rms_scale(std::span<double> x, const RmsScale& norm) {
  if (!norm) return;
  const auto* weight = static_cast<const float*>(norm.weight.data);
  const double squares = std::inner_product(x.begin(), x.end(), x.begin(), 0.0);
  const double rms = std::sqrt(squares / static_cast<double>(x.size()) + norm.eps);
  for (size_t i = 0; i < x.size(); ++i) x[i] *= weight[i] / rms;
}

void rotate(std::span<double> head, const Rotation& rotation, const std::function<int32_t(int64_t)>& position) {
  if (!rotation) return;
  const auto* frequencies = static_cast<const float*>(rotation.frequencies.data);
  const int64_t pairs = rotation.frequencies.cols;
  for (int64_t i = 0; i < pairs; ++i) {
    const double angle = static_cast<float>(position(i)) * frequencies[i];
    double& a = head[rotation.adjacent ? 2 * i : i];
    double& b = head[rotation.adjacent ? 2 * i + 1 : i + pairs];
    const double turned_a = a * std::cos(angle) - b * std::sin(angle);
    const double turned_b = a * std::sin(angle) + b * std::cos(angle);
    a = turned_a * rotation.magnitude;
    b = turned_b * rotation.magnitude;
  }
}

void for_each_index(int64_t count, int64_t cost, const std::function<void(int64_t)>& body) {
  constexpr int64_t kCostPerThread = 200'000;
  parallel_for(count, body, static_cast<int>(std::clamp<int64_t>(count * cost / kCostPerThread, 1, usable_cores())));
}

}  // namespace bitmill::ref
