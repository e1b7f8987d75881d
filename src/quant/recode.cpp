#include "quant/recode.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "base/error.h"
#include "base/sizes.h"

namespace bitmill {
namespace {

/// Eight digits of TQ1_0, each less one, are a number in balanced ternary. Its magnitude indexes the codebook.
void recode_trits(const Format& from, const std::byte* in, const Format& to, std::byte* out) {
  std::memset(out, 0, to.block_bytes[0]);
  for (int vector = 0; vector < from.block / 8; ++vector) {
    int number = 0;
    for (int i = 7; i >= 0; --i) number = 3 * number + static_cast<int>(from.code.read(in, 8 * vector + i)) - 1;
    to.code.write(out, vector, std::abs(number));
    to.sign.write(out, vector, number < 0 ? 1 : 0);
  }
  to.scale.write(out, 0, from.scale.read(in, 0));
}

/// E4M3 codes stay where they are, beside scales of 1.
OwnedMatrix with_unit_scales(Matrix matrix) {
  const int64_t bytes = matrix.rows * matrix.row_bytes(1);
  OwnedMatrix result{matrix, std::make_unique_for_overwrite<std::byte[]>(bytes)};
  constexpr float kOne = 1;
  for (int64_t at = 0; at < bytes; at += sizeof kOne) std::memcpy(&result.storage[at], &kOne, sizeof kOne);
  result.matrix.streams[1] = result.storage.get();
  return result;
}

}  // namespace

const Format& runnable(const Format& format) { return format.runs_as.empty() ? format : *find_format(format.runs_as); }

OwnedMatrix recode(const Matrix& source, int threads) {
  const Format& from = *source.format;
  const Format& to = runnable(from);
  invariant(&to != &from && source.cols % to.block == 0, "recode needs another format, whose blocks fit");
  Matrix matrix = source;
  matrix.format = &to;
  if (from.code.encoding == Encoding::e4m3) return with_unit_scales(matrix);

  OwnedMatrix result{matrix, std::make_unique_for_overwrite<std::byte[]>(matrix.bytes())};
  result.matrix.streams[0] = result.storage.get();
  constexpr int64_t kTaskBlocks = 1024;
  const int64_t blocks = source.rows * source.cols / from.block;
  const auto run = [&](int64_t task) {
    for (int64_t i = task * kTaskBlocks; i < std::min(blocks, (task + 1) * kTaskBlocks); ++i) {
      recode_trits(from, source.streams[0] + i * from.block_bytes[0], to, &result.storage[i * to.block_bytes[0]]);
    }
  };
  parallel_for(ceil_div(blocks, kTaskBlocks), run, threads);
  return result;
}

}  // namespace bitmill
