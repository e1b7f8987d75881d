#include "quant/recode.h"

#include <algorithm>
#include <array>
#include <bit>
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

/// `matrix` has the format to take, whose groups lie within the source's.
OwnedMatrix widened(const Matrix& source, const Matrix& matrix, int threads) {
  const Format& from = *source.format;
  const Format& to = *matrix.format;
  OwnedMatrix result{matrix, std::make_unique<std::byte[]>(matrix.bytes())};
  std::array<std::byte*, kMaxStreams> streams{result.storage.get()};
  for (int s = 1; s < kMaxStreams; ++s) streams[s] = streams[s - 1] + matrix.rows * matrix.row_bytes(s - 1);
  for (int s = 0; s < kMaxStreams; ++s) result.matrix.streams[s] = to.block_bytes[s] > 0 ? streams[s] : nullptr;
  const int shift = to.has_zero_points ? 0 : to.code.bias - from.code.bias;
  const auto widen_row = [&](int64_t row) {
    for (int64_t first = row * source.cols; first < (row + 1) * source.cols; first += to.block) {
      const auto in = [&](int s) { return source.streams[s] + first / from.block * from.block_bytes[s]; };
      const auto out = [&](int s) { return streams[s] + first / to.block * to.block_bytes[s]; };
      const auto start = static_cast<int>(first % from.block);
      for (int i = 0; i < to.block; ++i) to.code.write(out(0), i, from.code.read(in(0), start + i) + shift);
      const uint32_t scale = from.scale.read(in(1), 0);
      const bool same_type = from.scale.encoding == to.scale.encoding;
      to.scale.write(out(1), 0, same_type ? scale : std::bit_cast<uint32_t>(from.scale.value(scale)));
      if (to.has_zero_points) to.min.write(out(2), 0, from.has_zero_points ? from.min.read(in(2), 0) : from.code.bias);
    }
  };
  parallel_for(source.rows, widen_row, threads);
  return result;
}

}  // namespace

// NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): formats live in a static table
const Format& runnable(const Format& format) { return format.runs_as.empty() ? format : *find_format(format.runs_as); }

bool is_integers(const Format& format) {
  return format.has_zero_points || (format.scale.stream == 1 && format.code.bias > 0);
}

const Format* common_format(const Format& a, const Format& b) {
  if (&a == &b) return &a;
  if (!is_integers(a) || !is_integers(b)) return nullptr;
  const Encoding scales = a.scale.encoding == b.scale.encoding ? a.scale.encoding : Encoding::f32;
  return &*std::ranges::find_if(all_formats(), [&](const Format& format) {
    return is_integers(format) && format.has_zero_points == (a.has_zero_points || b.has_zero_points) &&
           format.code.bits() == std::max(a.code.bits(), b.code.bits()) && format.group == std::min(a.group, b.group) &&
           format.scale.encoding == scales;
  });
}

bool recodes_to(const Format& from, const Format& to) {
  return from.runs_as == to.name || (&from != &to && common_format(from, to) == &to);
}

OwnedMatrix recode(const Matrix& source, const Format& to, int threads) {
  const Format& from = *source.format;
  invariant(recodes_to(from, to) && source.cols % to.block == 0, "recode needs another format, whose blocks fit");
  Matrix matrix = source;
  matrix.format = &to;
  if (from.code.encoding == Encoding::e4m3) return with_unit_scales(matrix);
  if (is_integers(from)) return widened(source, matrix, threads);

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
