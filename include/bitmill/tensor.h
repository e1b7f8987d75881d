// A view of a two-dimensional array in a device's memory.
#pragma once

#include <cstddef>
#include <cstdint>

namespace bitmill {

enum class DType { f32, f16, bf16, i32 };

constexpr int64_t size_of(DType type) { return type == DType::f16 || type == DType::bf16 ? 2 : 4; }

/// Owns nothing. A vector is one row. A tensor with no data stands for an absent optional operand.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::f32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = cols;  // elements from one row to the next

  explicit operator bool() const { return data != nullptr; }

  [[nodiscard]] Tensor row_range(int64_t first, int64_t count) const {
    return {static_cast<std::byte*>(data) + first * stride * size_of(dtype), dtype, count, cols, stride};
  }
  [[nodiscard]] Tensor col_range(int64_t first, int64_t count) const {
    return {static_cast<std::byte*>(data) + first * size_of(dtype), dtype, rows, count, stride};
  }
};

}  // namespace bitmill
