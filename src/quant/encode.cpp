#include "quant/encode.h"

#include <algorithm>

#include "base/error.h"
#include "base/sizes.h"
#include "quant/encoder.h"

namespace bitmill {

OwnedMatrix quantize(const Matrix& source, const Format& format, int threads) {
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

  const Encoder encoder(format);
  const int64_t rows_per_task = ceil_div<int64_t>(1 << 16, source.cols);
  const auto encode_rows = [&](int64_t task) {
    const int64_t first = task * rows_per_task;
    Streams out = streams;
    for (int s = 0; s < kMaxStreams; ++s) out[s] += first * result.matrix.row_bytes(s);
    encoder.encode(source.row_range(first, std::min(rows_per_task, source.rows - first)), out, first);
  };
  parallel_for(ceil_div(source.rows, rows_per_task), encode_rows, threads > 0 ? threads : usable_cores());
  return result;
}

}  // namespace bitmill
