#include "quant/encode.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/error.h"
#include "base/sizes.h"
#include "quant/encoder.h"

namespace bitmill {
namespace {

/// The power of two that the source's weights must be divided by, or else they would vanish in a format whose floats
/// are f16 or E4M3. It is 1 unless the whole matrix is that small, which for most the first row disproves.
float scale_for_small_weights(const Matrix& source, const Format& format) {
  const Field& floats = format.outer_scale ? format.outer_scale : format.scale;
  if (floats.encoding != Encoding::f16 && floats.encoding != Encoding::e4m3) return 1;
  const float least = floats.encoding == Encoding::f16 ? 0x1p-9F : 0x1p-6F;
  std::vector<float> weights(source.cols);
  float largest = 0;
  for (int64_t row = 0; row < source.rows && largest < least; ++row) {
    decode_row(source, row, weights);
    for (const float weight : weights) largest = std::max(largest, std::abs(weight));
  }
  return largest >= least || !std::isnormal(largest) ? 1 : std::ldexp(1.0F, std::ilogb(largest));
}

}  // namespace

OwnedMatrix quantize(const Matrix& source, const Format& format, int threads) {
  require_writable(format);
  if (source.cols % format.block != 0) {
    fail(ErrorKind::invalid_argument, "{} needs rows of a multiple of {} weights, not {}", format.name, format.block,
         source.cols);
  }
  OwnedMatrix result{.matrix = {.format = &format, .rows = source.rows, .cols = source.cols}};
  result.storage = std::make_unique_for_overwrite<std::byte[]>(result.matrix.bytes());
  if (result.matrix.bytes() == 0) return result;
  Streams streams{};
  std::byte* next = result.storage.get();
  for (int s = 0; s < kMaxStreams && format.block_bytes[s] > 0; ++s) {
    result.matrix.streams[s] = streams[s] = next;
    next += source.rows * result.matrix.row_bytes(s);
  }

  result.matrix.scale = scale_for_small_weights(source, format);
  Matrix scaled = source;
  scaled.scale /= result.matrix.scale;
  const Encoder encoder(format);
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
