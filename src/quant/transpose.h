// Transposes a matrix of 16-bit or 32-bit floats.
#pragma once

#include <algorithm>
#include <cstring>

#include "quant/matrix.h"

namespace bitmill {

/// Writes `rows` rows of the transpose, from `first` on. In bands, so that each cache line of the source is fetched
/// once.
inline void transpose_rows(const Matrix& source, int64_t first, int64_t rows, std::byte* out) {
  constexpr int64_t kBand = 16;
  const auto copy = [&]<size_t Size>() {
    for (int64_t band = 0; band < rows; band += kBand) {
      const int64_t height = std::min(kBand, rows - band);
      for (int64_t col = 0, cols = source.rows; col < cols; ++col) {
        const std::byte* from = source.streams[0] + (col * source.cols + first + band) * Size;
        for (int64_t r = 0; r < height; ++r) std::memcpy(out + ((band + r) * cols + col) * Size, from + r * Size, Size);
      }
    }
  };
  source.format->block_bytes[0] == 4 ? copy.operator()<4>() : copy.operator()<2>();
}

}  // namespace bitmill
