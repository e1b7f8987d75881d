// A weight matrix in its file layout, and the reference decoder.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "quant/format.h"

namespace bitmill {

/// Owns nothing. Each stream holds its rows back to back, at any alignment.
struct Matrix {
  const Format* format = nullptr;
  int64_t rows = 0;  // N
  int64_t cols = 0;  // K, a multiple of the format's block
  std::array<const std::byte*, kMaxStreams> streams{};
  float scale = 1;  // multiplies every weight: NVFP4's tensor scale
  /// If set, the stored column i is the matrix's column `column_order[i]`: GPTQ's activation order, sorted by group.
  const int32_t* column_order = nullptr;

  [[nodiscard]] int64_t row_bytes(int stream) const { return format->row_bytes(stream, cols); }
  [[nodiscard]] int64_t bytes() const { return rows * (row_bytes(0) + row_bytes(1) + row_bytes(2)); }

  [[nodiscard]] Matrix row_range(int64_t first, int64_t count) const {
    Matrix part = *this;
    part.rows = count;
    for (int s = 0; s < kMaxStreams; ++s) part.streams[s] += first * row_bytes(s);
    return part;
  }
};

/// Decodes one row, a weight at a time, straight from the format's description. No fast path shares this code.
void decode_row(const Matrix& matrix, int64_t row, std::span<float> out);

}  // namespace bitmill
