#include "quant/encoder.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/sizes.h"

namespace bitmill {

bool encode_blocks_avx2(const BlockPlan& plan, const BlockRun& run);

namespace {

using FirstWords = std::array<int, kMaxStreams + 1>;

FirstWords first_words(const Format& format) {
  FirstWords first{};
  for (int s = 0; s < kMaxStreams; ++s) first[s + 1] = first[s] + ceil_div(format.block_bytes[s], 4);
  return first;
}

BlockPlan::Part part_of(const Field& field, const FirstWords& first, int elements, float if_absent) {
  BlockPlan::Part part{Levels(field, if_absent), field.low.width, field.high.width};
  const auto place = [&](const BitRun& run, int i) {
    return static_cast<uint16_t>(32 * first[field.stream] + run.position(i));
  };
  for (int i = 0; i < elements; ++i) part.places.push_back({place(field.low, i), place(field.high, i)});
  return part;
}

}  // namespace

BlockPlan::BlockPlan(const Format& described)
    : format(described),
      first_word(first_words(format)),
      code(part_of(format.code, first_word, format.block, 0)),
      scale(part_of(format.scale, first_word, format.block / format.group, 1)),
      min(part_of(format.min, first_word, format.block / format.group, 0)),
      outer_scale(part_of(format.outer_scale, first_word, 1, 1)),
      outer_min(part_of(format.outer_min, first_word, 1, 1)),
      offset(!format.min        ? Offset::none
             : format.outer_min ? Offset::negative
                                : Offset::any),
      negative_scale(!scale.levels.is_listed() || scale.levels.lowest() < 0) {
  invariant(format.block <= kMaxBlock && format.block / format.group <= kMaxGroups && first_word.back() <= kMaxWords,
            "a block fits the encoder's arrays");
  if (format.code.bits() >= 8) {  // too fine for a search to be worth its time
    starts = polish_steps = 0;
  } else if (format.gguf_type >= 0 && !format.outer_scale && code.levels.is_uniform()) {
    starts = 3;  // their makers do not search at all, and this much takes no longer than they do
    polish_steps = 1;
  }
  // The makers' encoder never writes a code of -128, so a kernel elsewhere may rely on negating one.
  if (format.code.encoding == Encoding::twos_complement) code.levels.values.front() = -127;
}

EncodeBlocks fastest_block_encoder() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) return encode_blocks_avx2;
#endif
  return encode_blocks_plain;
}

WeightEncoder::WeightEncoder(const Format& format, EncodeBlocks blocks)
    : plan_(format), blocks_(format.code.codebook != nullptr ? encode_vectors : blocks) {}

void WeightEncoder::encode(const Matrix& source, const Streams& out, int64_t first_row,
                           std::span<const float> importance) const {
  const Format& format = plan_.format;
  const int64_t per_row = source.cols / format.block;
  if (source.format->is_dense() && source.scale == 1 &&
      blocks_(plan_, {source.streams[0], source.format->code.encoding, source.rows * per_row, out, importance})) {
    return;
  }
  // The slow way takes any source, and finds the row at fault.
  std::vector<float> weights(source.cols);
  for (int64_t row = 0; row < source.rows; ++row) {
    decode_row(source, row, weights);
    Streams line = out;
    for (int s = 0; s < kMaxStreams; ++s) line[s] += row * format.row_bytes(s, source.cols);
    if (blocks_(plan_, {std::as_bytes(std::span(weights)).data(), Encoding::f32, per_row, line, importance})) continue;
    if (std::ranges::all_of(weights, [](float weight) { return std::isfinite(weight); })) {
      fail(ErrorKind::invalid_argument, "a weight in row {} is too large for {}", first_row + row, format.name);
    }
    fail(ErrorKind::invalid_argument, "cannot quantize: row {} holds NaN or infinity", first_row + row);
  }
}

}  // namespace bitmill
