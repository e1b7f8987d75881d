#include "gpu/kernels/portable/file_decoder.h"

#include <numeric>

#include "base/sizes.h"
#include "gpu/kernels/common/math.h"

namespace bitmill::gpu {
namespace {

constexpr int kWidestLoad = 16;
constexpr int kMostWeights = 32;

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
  const int weights = std::min({static_cast<int>(std::bit_ceil(8U * bytes / codes.width)), kMostWeights, block});
  std::vector<int> digits(std::countr_zero(static_cast<unsigned>(block)));
  std::iota(digits.begin(), digits.end(), 0);
  std::ranges::sort(digits, {}, [&](int d) { return codes.strides[d]; });
  for (int i = 0; 1 << i < weights; ++i) unit_digits |= 1U << digits[i];
}

int FileLayout::unit_registers() const {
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

std::vector<LoadedField> load_fields(const FileLayout& layout, std::vector<BlockBytes>& streams, U32 unit) {
  const Format& format = *layout.format;
  std::vector<LoadedField> fields;
  const auto load = [&](const Field& field, int weights_per_element) {
    Elements elements{layout.unit_columns(), (~layout.unit_digits & (layout.block - 1)) / weights_per_element,
                      layout.first_column(unit) / weights_per_element};
    for (int& i : elements.fixed) i /= weights_per_element;
    fields.emplace_back(field, streams[field.stream], elements);
  };
  load(format.code, 1);
  load(format.scale, format.group);
  load(format.min, format.group);
  load(format.outer_scale, layout.block);
  load(format.outer_min, layout.block);
  return fields;
}

LoadedUnit::LoadedUnit(const FileLayout& layout, const FileRow& row, U32 block, U32 unit)
    : format_(layout.format), columns_(layout.unit_columns()) {
  std::vector<BlockBytes> streams;
  for (int s = 0; s < kMaxStreams; ++s) {
    streams.emplace_back(row[s] + mul_wide(block, layout.block_bytes(s)), layout.alignment[s]);
  }
  fields_ = load_fields(layout, streams, unit);
}

// Scales apply to a group's sum. The sums of x are the same for every row, and the language works them out once.
F32 LoadedUnit::add_product(const Vals<float>& x, F32 total) const {
  if (format_->is_dense()) {
    for (size_t i = 0; i < x.size(); ++i) total = fma(fields_[kCode].number(columns_[i]).value(), x[i], total);
    return total;
  }
  // Taking the offset away once for a group saves an instruction a weight, but costs digits if it dwarfs the codes.
  const auto defers_offset = [&](const BiasedNumber& code) {
    return format_->code.bits() >= 4 && code.offset > 0 && code.offset < 256;
  };
  for (size_t i = 0; i < x.size();) {
    const int group = columns_[i] / format_->group;
    F32 dot = 0.0F;
    Vals<float> group_x;
    BiasedNumber code;
    for (; i < x.size() && columns_[i] / format_->group == group; ++i) {
      code = fields_[kCode].number(columns_[i]);
      dot = fma(defers_offset(code) || code.offset == 0 ? code.raw : code.raw - code.offset, x[i], dot);
      group_x.push_back(x[i]);
    }
    const auto factor = [&](FieldIndex inner, FieldIndex outer) {
      return fields_[inner].number(group).value() * fields_[outer].number(0).value();
    };
    if (defers_offset(code)) dot = fma(sum(group_x), -code.offset, dot);
    total = fma(dot, factor(kScale, kOuterScale) * code.unit, total);
    if (format_->min) total = fma(factor(kMin, kOuterMin), sum(group_x) * format_->min_sign, total);
  }
  return total;
}

}  // namespace bitmill::gpu
