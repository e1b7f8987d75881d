#include "gpu/kernels/weights/file_unit.h"

#include <numeric>

#include "base/sizes.h"
#include "gpu/kernels/weights/loaded_run.h"

namespace bitmill::gpu {
namespace {

constexpr int kWidestLoad = 16;
constexpr int kMostWeights = 32;

/// The digits of a weight's index that differ among up to `weights` whose codes lie closest together.
uint32_t adjacent_codes(const FileLayout& layout, int weights) {
  const Field& code = layout.format->code;
  std::vector<int> digits(std::countr_zero(static_cast<unsigned>(layout.block)));
  std::iota(digits.begin(), digits.end(), 0);
  if (code.codebook == nullptr) std::ranges::sort(digits, {}, [&](int d) { return code.low.strides[d]; });
  uint32_t chosen = 0;
  for (int i = 0; 1 << i < std::min(weights, layout.block); ++i) chosen |= 1U << digits[i];
  return chosen;
}

/// Making it loads, and using it only computes.
class UnitSource final : public BitSource {
 public:
  UnitSource(const FileLayout& layout, std::vector<BlockBytes>& streams, U32 unit) : BitSource(*layout.format) {
    const Format& f = format();
    for (const Field* field : {&f.code, &f.sign, &f.scale, &f.min, &f.outer_scale, &f.outer_min}) {
      if (!*field) continue;
      const int shift = std::countr_zero(static_cast<unsigned>(f.weights_of(*field)));
      Elements elements{{}, (~layout.unit_digits & (layout.block - 1)) >> shift, layout.first_column(unit), shift};
      for (const int column : layout.unit_columns()) {
        if (elements.fixed.empty() || elements.fixed.back() != column >> shift)
          elements.fixed.push_back(column >> shift);
      }
      for (int piece = 1; piece < field->pieces; ++piece) elements.fixed.push_back(piece);
      Runs& runs = fields_[field];
      runs.low = LoadedRun(streams[field->stream], field->low, elements);
      if (field->high.width > 0) runs.high = LoadedRun(streams[field->stream], field->high, elements);
    }
  }

  BitsAt find(const Field& field, int column) override {
    const Runs& runs = fields_.at(&field);
    const int element = column / format().weights_of(field);
    const int width = field.low.width;
    if (field.high.width > 0 && field.bits() <= 8) return join_in_bytes(field, runs, element);
    BitsAt at = runs.low.find(element);
    if (field.bits() == width) {
      if (&field == &format().code && field.encoding == Encoding::twos_complement) at.word = at.word ^ 0x80 * kEachByte;
      return at;
    }
    U32 bits = at.extract(width);
    for (int piece = 1; piece < field.pieces; ++piece)
      bits = bits | runs.low.find(piece).extract(width) << piece * width;
    return {field.high.width == 0 ? bits : bits | runs.high.find(element).extract(field.high.width) << width};
  }

  BitsAt code_byte(int column) override {
    const LoadedRun& run = fields_.at(&format().code).low;
    return {run.byte(run.position(column) & ~7), run.position(column) % 8};
  }

 private:
  struct Runs {
    LoadedRun low;
    LoadedRun high;
  };

  /// Joins the two runs of four elements at once. Each becomes the byte that its low bits came from.
  static BitsAt join_in_bytes(const Field& field, const Runs& runs, int element) {
    const int width = field.low.width;
    const int at = runs.low.position(element);
    const int byte = at % 32 / 8;
    const int from = runs.high.position(element);
    const U32 low = runs.low.word(at / 32, at % 8) & low_bits(width) * kEachByte;
    const bool adjacent = field.high.width == 1 && field.high.strides[0] == 1 && from % 4 == byte;
    const U32 high = adjacent ? (runs.high.word(from / 32, from % 32 - byte) & 0xF) * (kToBytes << width)
                              : runs.high.word(from / 32, from % 32 - 8 * byte - width);
    return {low | (high & (low_bits(field.high.width) << width) * kEachByte), 8 * byte, true};
  }

  std::map<const Field*, Runs> fields_;
};

}  // namespace

FileLayout::FileLayout(const Matrix& matrix) : format(matrix.format), cols(matrix.cols), block(format->block) {
  const BitRun& codes = format->code.low;
  if (format->is_dense()) block = static_cast<int>(std::gcd(cols, 8 * kWidestLoad / codes.width));
  for (int s = 0; s < kMaxStreams; ++s) {
    const auto misplacement = static_cast<int>(std::bit_cast<uintptr_t>(matrix.streams[s]) % kWidestLoad);
    alignment[s] = block_bytes(s) == 0 ? 1 : std::gcd(std::gcd(misplacement, block_bytes(s)), kWidestLoad);
  }
  // A load takes a cycle for each cache line that the warp touches, which short units keep few, for x too.
  const int bytes = format->is_dense() ? kWidestLoad : alignment[0] > 1 || codes.width > 4 ? 8 : 4;
  const int weights = static_cast<int>(std::bit_ceil(8U * bytes / codes.width));
  unit_digits =
      adjacent_codes(*this, format->code.codebook != nullptr ? kMostWeights : std::min(weights, kMostWeights));
}

FileLayout FileLayout::by_codes(const Matrix& matrix, int weights) {
  FileLayout layout(matrix);
  layout.unit_digits = adjacent_codes(layout, weights);
  return layout;
}

FileLayout FileLayout::by_columns(const Matrix& matrix, int weights) {
  FileLayout layout(matrix);
  layout.unit_digits = std::min(layout.block, weights) - 1;
  return layout;
}

int FileLayout::unit_registers() const {
  constexpr int kCodebookRegisters = 12;  // its indices, signs and scales, and some entries on their way
  if (format->code.codebook != nullptr) return kCodebookRegisters;
  const int part_bits = 8 * std::min(alignment[0], 4);
  const auto parts = [&](int bits) { return ceil_div(unit_weights() * bits, part_bits); };
  const int codes = parts(format->code.low.width);
  const int high_codes = format->code.high.width == 0 ? 0 : format->code.high.strides[0] < 8 ? 2 : codes;
  return codes + high_codes + (format->is_dense() ? 0 : format->outer_scale ? 4 : format->min ? 2 : 1);
}

std::vector<int> FileLayout::unit_columns() const {
  std::vector<int> columns;
  for (uint32_t i = 0; i <= unit_digits; ++i) {
    if ((i & ~unit_digits) == 0) columns.push_back(static_cast<int>(i));
  }
  return columns;
}

U32 FileLayout::first_column(U32 unit) const {
  U32 column = 0;
  for (int digit = 0, used = 0; 1 << digit < block; ++digit) {
    if ((unit_digits >> digit & 1) != 0) continue;
    column = column | (unit & 1 << used) << (digit - used);
    ++used;
  }
  return column;
}

RowStreams row_streams(KernelBuilder& k, const std::string& name, const FileLayout& layout, U64 row, ir::Cache cache) {
  RowStreams streams;
  for (int s = 0; s < kMaxStreams; ++s) {
    streams[s] =
        k.global<uint8_t>(name + std::to_string(s)).with(cache) + row * layout.format->row_bytes(s, layout.cols);
  }
  return streams;
}

Decoder load_unit(const FileLayout& layout, const RowStreams& row, U32 block, U32 unit, const DecodeContext& context) {
  std::vector<BlockBytes> streams;
  for (int s = 0; s < kMaxStreams; ++s) {
    streams.emplace_back(row[s] + mul_wide(block, layout.block_bytes(s)), layout.alignment[s], context.is_apple());
  }
  return {std::make_unique<UnitSource>(layout, streams, unit), context};
}

Vals<float> load_unit_columns(const FileLayout& layout, const TensorRef& first) {
  const int run = 1 << std::countr_one(layout.unit_digits);
  Vals<float> values;
  for (const int column : layout.unit_columns()) {
    if (column % run != 0) continue;
    for (const F32& v : (first + column).load(run)) values.push_back(v);
  }
  return values;
}

}  // namespace bitmill::gpu
