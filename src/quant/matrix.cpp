#include "quant/matrix.h"

#include "base/error.h"

namespace bitmill {

void decode_row(const Matrix& matrix, int64_t row, std::span<float> out) {
  invariant(static_cast<int64_t>(out.size()) == matrix.cols, "decode_row needs room for exactly one row");
  const Format& f = *matrix.format;
  const Matrix line = matrix.row_range(row, 1);
  for (int64_t block = 0; block < matrix.cols / f.block; ++block) {
    const auto number = [&](const Field& field, int index, float if_absent) {
      if (!field) return if_absent;
      return field.value(field.read(line.streams[field.stream] + block * f.block_bytes[field.stream], index));
    };
    for (int group = 0; group < f.block / f.group; ++group) {
      const float scale = number(f.outer_scale, 0, 1) * number(f.scale, group, 1);
      const float min = f.min_sign * number(f.outer_min, 0, 1) * number(f.min, group, 0);
      for (int i = group * f.group; i < (group + 1) * f.group; ++i) {
        out[block * f.block + i] = (scale * number(f.code, i, 0) + min) * matrix.scale;
      }
    }
  }
}

}  // namespace bitmill
