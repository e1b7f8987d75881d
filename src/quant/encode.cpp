#include "quant/encode.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

#include "base/error.h"
#include "base/half.h"
#include "base/sizes.h"
#include "quant/fit.h"
#include "quant/levels.h"

namespace bitmill {
namespace {

using Streams = std::array<std::byte*, kMaxStreams>;

/// A field's levels, and the place of each of its elements in a block.
class FieldWriter {
 public:
  FieldWriter(const Field& field, int elements, float if_absent) : levels(field, if_absent), field_(field) {
    for (int i = 0; i < elements; ++i) places_.emplace_back(field.low.position(i), field.high.position(i));
  }

  /// The block starts out as zeros.
  void write(const Streams& block, int index, uint32_t bits) const {
    put(block[field_.stream], places_[index].first, field_.low.width, bits & ((uint64_t{1} << field_.low.width) - 1));
    put(block[field_.stream], places_[index].second, field_.high.width, uint64_t{bits} >> field_.low.width);
  }

  Levels levels;

 private:
  static void put(std::byte* block, unsigned position, unsigned width, uint64_t bits) {
    bits <<= position % 8;
    for (unsigned byte = position / 8; 8 * byte < position + width; ++byte, bits >>= 8)
      block[byte] |= static_cast<std::byte>(bits);
  }

  const Field& field_;
  std::vector<std::pair<int, int>> places_;
};

/// Fits a line to each group, takes the outer scales from the largest, and then picks for each group the storable scale
/// and min of least error. Not thread-safe: copy it.
class BlockEncoder {
 public:
  explicit BlockEncoder(const Format& format)
      : format_(format),
        lines_(format.block / format.group),
        code_(format.code, format.block, 0),
        scale_(format.scale, format.block / format.group, 1),
        min_(format.min, format.block / format.group, 0),
        outer_scale_(format.outer_scale, 1, 1),
        outer_min_(format.outer_min, 1, 1) {
    using enum Freedom::Offset;
    freedom_.offset = !format.min ? none : format.outer_min ? negative : any;
    freedom_.negative_scale = !scale_.levels.is_listed() || scale_.levels.lowest() < 0;
  }

  void encode(std::span<const float> weights, const Streams& block) {
    if (format_.is_dense()) return code_.write(block, 0, storable(code_.levels.nearest(weights[0])).bits);
    const auto group = [&](size_t index) { return weights.subspan(index * format_.group, format_.group); };
    for (size_t g = 0; g < lines_.size(); ++g) lines_[g] = ideal_line(group(g));
    const Line unit = {write_outer(block, outer_scale_, scale_, &Line::scale, 1),
                       write_outer(block, outer_min_, min_, &Line::offset, format_.min_sign)};
    for (int g = 0; g < std::ssize(lines_); ++g) write_group(block, g, group(g), unit);
  }

 private:
  /// Scales that are 8-bit floats lie too far apart for a fitted line to survive rounding.
  [[nodiscard]] bool has_coarse_scales() const { return scale_.levels.is_listed() && !scale_.levels.is_uniform(); }

  [[nodiscard]] Line ideal_line(std::span<const float> weights) const {
    if (!has_coarse_scales()) return fit_line(weights, code_.levels, freedom_);
    float peak = 0;
    for (const float weight : weights) peak = std::max(peak, std::abs(weight));
    return {peak / code_.levels.highest(), 0};
  }

  [[nodiscard]] Level storable(Level level) const {
    if (!std::isfinite(level.value)) fail(ErrorKind::invalid_argument, "a weight is too large for {}", format_.name);
    return level;
  }

  /// Returns what one unit of `inner` is then worth.
  float write_outer(const Streams& block, const FieldWriter& outer, const FieldWriter& inner, float Line::* part,
                    float sign) {
    if (outer.levels.is_listed()) return sign;  // absent
    float peak = 0;
    for (const Line& line : lines_) peak = std::abs(line.*part) > std::abs(peak) ? line.*part : peak;
    const Level level = storable(outer.levels.nearest(sign * peak / inner.levels.extreme()));
    outer.write(block, 0, level.bits);
    return sign * level.value;
  }

  void write_group(const Streams& block, int index, std::span<const float> weights, Line unit) {
    scale_.levels.around(lines_[index].scale * inverse_of(unit.scale), format_.scale.encoding == Encoding::e4m3 ? 3 : 1,
                         scales_);
    min_.levels.around(lines_[index].offset * inverse_of(unit.offset), 1, mins_);
    Level scale = storable(scales_.back());
    Level min = storable(mins_.back());
    if (scales_.size() * mins_.size() > 1) {
      float least = std::numeric_limits<float>::infinity();
      for (const Level& s : scales_) {
        for (const Level& m : mins_) {
          const float error = line_error(weights, code_.levels, {unit.scale * s.value, unit.offset * m.value});
          if (error < least) std::tie(least, scale, min) = std::tuple(error, s, m);
        }
      }
    }
    scale_.write(block, index, scale.bits);
    min_.write(block, index, min.bits);
    const float inverse = inverse_of(unit.scale * scale.value);
    const float offset = unit.offset * min.value;
    for (int i = 0; i < format_.group; i += kLanes) {
      const auto codes = code_.levels.nearest_bits((load_lanes(&weights[i]) - offset) * inverse);
      for (int lane = 0; lane < kLanes; ++lane) code_.write(block, index * format_.group + i + lane, codes[lane]);
    }
  }

  const Format& format_;
  Freedom freedom_;
  std::vector<Line> lines_;
  FieldWriter code_, scale_, min_, outer_scale_, outer_min_;
  std::vector<Level> scales_, mins_;  // one group's candidates
};

/// `decode_row`, with a short cut for the float types that nearly every source has.
void read_row(const Matrix& source, int64_t row, std::span<float> out) {
  const std::byte* bytes = source.row_range(row, 1).streams[0];
  const Encoding encoding = source.format->code.encoding;
  if (!source.format->is_dense() || source.scale != 1) {
    decode_row(source, row, out);
  } else if (encoding == Encoding::f32) {
    std::memcpy(out.data(), bytes, out.size_bytes());
  } else {
    for (size_t i = 0; i < out.size(); ++i) {
      uint16_t half = 0;
      std::memcpy(&half, bytes + i * sizeof(half), sizeof(half));
      out[i] = encoding == Encoding::f16 ? f16_to_float(half) : bf16_to_float(half);
    }
  }
  if (!std::ranges::all_of(out, [](float weight) { return std::isfinite(weight); })) {
    fail(ErrorKind::invalid_argument, "cannot quantize: row {} of a matrix holds NaN or infinity", row);
  }
}

}  // namespace

OwnedMatrix quantize(const Matrix& source, const Format& format, int threads) {
  if (source.cols % format.block != 0) {
    fail(ErrorKind::invalid_argument, "{} needs rows of a multiple of {} weights, not {}", format.name, format.block,
         source.cols);
  }
  OwnedMatrix result{.matrix = {.format = &format, .rows = source.rows, .cols = source.cols}};
  result.storage = std::make_unique<std::byte[]>(result.matrix.bytes());
  if (result.matrix.bytes() == 0) return result;
  Streams streams{};
  std::byte* next = result.storage.get();
  for (int s = 0; s < kMaxStreams && format.block_bytes[s] > 0; ++s) {
    result.matrix.streams[s] = streams[s] = next;
    next += source.rows * result.matrix.row_bytes(s);
  }

  const BlockEncoder prototype(format);
  const int64_t rows_per_task = ceil_div<int64_t>(1 << 16, source.cols);
  const int64_t blocks_per_row = source.cols / format.block;
  const auto encode_rows = [&](int64_t task) {
    BlockEncoder encoder = prototype;
    std::vector<float> weights(source.cols);
    for (int64_t row = task * rows_per_task; row < std::min((task + 1) * rows_per_task, source.rows); ++row) {
      read_row(source, row, weights);
      for (int64_t b = 0; b < blocks_per_row; ++b) {
        Streams block = streams;
        for (int s = 0; s < kMaxStreams; ++s) block[s] += (row * blocks_per_row + b) * format.block_bytes[s];
        encoder.encode(std::span(weights).subspan(b * format.block, format.block), block);
      }
    }
  };
  parallel_for(ceil_div(source.rows, rows_per_task), encode_rows, threads > 0 ? threads : usable_cores());
  return result;
}

}  // namespace bitmill
