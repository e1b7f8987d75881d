#include "quant/matrix.h"

#include "base/error.h"

namespace bitmill {

void decode_row(const Matrix& matrix, int64_t row, std::span<float> out) {
  invariant(static_cast<int64_t>(out.size()) == matrix.cols, "decode_row needs room for exactly one row");
  const Format& f = *matrix.format;
  const Matrix line = matrix.row_range(row, 1);
  for (int64_t block = 0; block < matrix.cols / f.block; ++block) {
    const auto bits = [&](const Field& field, int index) {
      return field.read(line.streams[field.stream] + block * f.block_bytes[field.stream], index);
    };
    const auto number = [&](const Field& field, int index, float if_absent) {
      return field ? field.value(bits(field, index)) : if_absent;
    };
    const auto code = [&](int i) {
      const Codebook* book = f.code.codebook;
      if (book == nullptr) return number(f.code, i, 0);
      const uint32_t digit = book->entries[bits(f.code, i / book->width)] >> 4 * (i % book->width) & 7;
      const uint32_t sign = f.sign ? f.sign.signs(bits(f.sign, i / f.sign_group)) >> i % 8 & 1 : 0;
      return f.code.value(digit + 8 * sign);
    };
    for (int group = 0; group < f.block / f.group; ++group) {
      const float scale = number(f.outer_scale, 0, 1) * number(f.scale, group, 1);
      const float min = f.min_sign * (f.has_zero_points ? scale : number(f.outer_min, 0, 1)) * number(f.min, group, 0);
      for (int i = group * f.group; i < (group + 1) * f.group; ++i) {
        const int64_t column = block * f.block + i;
        out[matrix.column_order != nullptr ? matrix.column_order[column] : column] =
            (scale * code(i) + min) * matrix.scale;
      }
    }
  }
}

}  // namespace bitmill
