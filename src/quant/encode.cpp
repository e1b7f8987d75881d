#include "quant/encode.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/error.h"
#include "base/sizes.h"
#include "quant/encoder.h"
#include "quant/recode.h"

namespace bitmill {
namespace {

/// The encoding of the format's only floats, or of its outermost.
Encoding floats_of(const Format& format) {
  return (format.outer_scale ? format.outer_scale : format.scale ? format.scale : format.code).encoding;
}

/// The largest magnitude among the weights if all are below `least`, and else 0. For most the first row decides.
float largest_below(std::span<const Matrix> parts, float least, const std::function<void(const Matrix&)>& read = {}) {
  constexpr int64_t kWeightsAtOnce = 1 << 20;
  float largest = 0;
  for (const Matrix& part : parts) {
    std::vector<float> weights(part.cols);
    for (int64_t row = 0; row < part.rows; ++row) {
      decode_row(part, row, weights);
      for (const float weight : weights) largest = std::max(largest, std::abs(weight));
      if (largest >= least) return 0;
      if (read && (row + 1) * part.cols % kWeightsAtOnce < part.cols) read(part.row_range(0, row + 1));
    }
  }
  return largest;
}

/// The power of two that the weights are divided by, so that scales in f16 or E4M3 keep their digits.
float tensor_scale_for(const Matrix& source, const Format& format) {
  const Encoding floats = floats_of(format);
  if (format.is_dense() || (floats != Encoding::f16 && floats != Encoding::e4m3)) return 1;
  const float largest = largest_below({&source, 1}, floats == Encoding::f16 ? 0x1p-9F : 0x1p-6F);
  return std::isnormal(largest) ? std::ldexp(1.0F, std::ilogb(largest)) : 1;
}

}  // namespace

void require_large_enough(std::span<const Matrix> parts, const Format& format,
                          const std::function<void(const Matrix&)>& read) {
  if (floats_of(format) != Encoding::f16 || parts.empty() || parts[0].format == &format) return;
  // Below these, the f16 that stands for the largest weight is within a few steps of zero.
  const float least = format.outer_scale ? 0x1p-12F : format.is_dense() ? 0x1p-17F : 0x1p-15F;
  if (const float largest = largest_below(parts, least, read); std::isnormal(largest)) {
    fail(ErrorKind::invalid_argument, "no weight is above {:.2g}, which is too small for {}", largest, format.name);
  }
}

OwnedMatrix quantize(const Matrix& source, const Format& format, int threads) {
  if (source.cols % format.block != 0) {
    fail(ErrorKind::invalid_argument, "{} needs rows of a multiple of {} weights, not {}", format.name, format.block,
         source.cols);
  }
  if (recodes_to(*source.format, format)) return recode(source, format, threads > 0 ? threads : usable_cores());
  require_writable(format);
  OwnedMatrix result{.matrix = {.format = &format, .rows = source.rows, .cols = source.cols}};
  result.storage = std::make_unique_for_overwrite<std::byte[]>(result.matrix.bytes());
  if (result.matrix.bytes() == 0) return result;
  Streams streams{};
  std::byte* next = result.storage.get();
  for (int s = 0; s < kMaxStreams && format.block_bytes[s] > 0; ++s) {
    result.matrix.streams[s] = streams[s] = next;
    next += source.rows * result.matrix.row_bytes(s);
  }

  if (format.is_dense()) require_large_enough({&source, 1}, format);
  result.matrix.scale = tensor_scale_for(source, format);
  Matrix scaled = source;
  scaled.scale /= result.matrix.scale;
  const WeightEncoder encoder(format);
  const int64_t rows_per_task = ceil_div<int64_t>(1 << 16, source.cols);
  const auto encode_rows = [&](int64_t task) {
    const int64_t first = task * rows_per_task;
    Streams out = streams;
    for (int s = 0; s < kMaxStreams; ++s) out[s] += first * result.matrix.row_bytes(s);
    encoder.encode(scaled.row_range(first, std::min(rows_per_task, source.rows - first)), out, first);
  };
  parallel_for(ceil_div(source.rows, rows_per_task), encode_rows, threads > 0 ? threads : usable_cores());
  return result;
}

}  // namespace bitmill
