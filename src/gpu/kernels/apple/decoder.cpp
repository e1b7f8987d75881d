#include "gpu/kernels/apple/decoder.h"

#include <cmath>
#include <numeric>

#include "gpu/kernels/common/math.h"

namespace bitmill::gpu::apple {
namespace {

/// The `width` bits at `position` of a word, which lie within one byte, less `bias`.
BiasedNumber as_subnormal(U32 word, int position, int width, int bias) {
  const int low = position % 8;
  const U32 pair = word >> (position & 8) & (((1U << width) - 1) << low) * 0x10001U;
  const float unit = std::ldexp(1.0F, 24 - low);
  return {unpack_f16(pair, position / 16), static_cast<float>(bias) / unit, unit};
}

}  // namespace

FileLayout streaming_layout(const Matrix& matrix) {
  FileLayout layout(matrix);
  const Format& format = *matrix.format;
  std::vector<int> digits(std::countr_zero(static_cast<unsigned>(layout.block)));
  std::iota(digits.begin(), digits.end(), 0);
  std::ranges::sort(digits, {}, [&](int d) { return format.code.low.strides[d]; });
  const int weights = std::min(layout.block, format.outer_scale ? 64 : 32);
  layout.unit_digits = 0;
  for (int i = 0; 1 << i < weights; ++i) layout.unit_digits |= 1U << digits[i];
  return layout;
}

FileLayout tiling_layout(const Matrix& matrix) {
  FileLayout layout(matrix);
  layout.unit_digits = std::min(layout.block, 16) - 1;
  return layout;
}

Ptr<float> make_code_table(KernelBuilder& k, const Format& format) {
  if (format.code.encoding != Encoding::table) return {};
  std::array<uint32_t, 4> words{};
  for (int i = 0; i < 16; ++i) words[i / 4] |= static_cast<uint32_t>(format.code.table[i] + 128) << (i % 4 * 8);
  const auto value = [&](U32 code) {
    const Bool odd = (code & 4) != 0;
    const U32 word = select(code < 8, select(odd, U32(words[1]), words[0]), select(odd, U32(words[3]), words[2]));
    return fma(convert<float>(word >> code % 4 * 8 & 0xFF), format.code.unit, -128 * format.code.unit);
  };
  const Ptr<float> table = k.shared<float>(2 * 256);
  const F32 low = value(k.thread_index() % 16);
  k.loop(k.thread_index(), 256, k.threads(), [&](U32 byte) { (table + byte * 2).store({low, value(byte / 16)}); });
  k.sync_block();
  return table;
}

FileRow matrix_row(KernelBuilder& k, const std::string& name, const FileLayout& layout, U64 row, ir::Cache cache) {
  FileRow streams;
  for (int s = 0; s < kMaxStreams; ++s) {
    streams[s] =
        k.global<uint8_t>(name + std::to_string(s)).with(cache) + row * layout.format->row_bytes(s, layout.cols);
  }
  return streams;
}

Unit::Unit(const FileLayout& layout, const FileRow& row, U32 block, U32 unit, Ptr<float> table)
    : format_(layout.format) {
  std::vector<BlockBytes> streams;
  for (int s = 0; s < kMaxStreams; ++s) {
    streams.emplace_back(row[s] + mul_wide(block, layout.block_bytes(s)), layout.alignment[s], true);
  }
  fields_ = load_fields(layout, streams, unit);
  if (format_->code.encoding == Encoding::table) {
    look_up(layout, table);
  } else {
    for (const int column : layout.unit_columns()) codes_[column] = decode(column);
  }
}

BiasedNumber Unit::decode(int column) const {
  const Field& code = format_->code;
  const LoadedField& loaded = fields_[kCode];
  const int at = loaded.low().position(column);
  if (code.encoding == Encoding::twos_complement)
    return as_subnormal(loaded.low().word(at / 32) ^ 0x80808080U, at % 32, 8, 128);
  if (code.encoding == Encoding::integer && 8 % code.low.width == 0) {
    if (code.high.width > 0) return as_subnormal(loaded.unsigned_bytes(column), at % 32 / 8 * 8, 8, code.bias);
    return as_subnormal(loaded.low().word(at / 32), at % 32, code.low.width, code.bias);
  }
  const BiasedNumber number = loaded.number(column);
  return number.offset == 0 ? number
                            : BiasedNumber{number.value()};  // so large an offset would cancel the sum's digits
}

void Unit::look_up(const FileLayout& layout, Ptr<float> table) {
  const LoadedRun& run = fields_[kCode].low();
  std::map<int, int> columns;  // by position
  for (const int column : layout.unit_columns()) columns[run.position(column)] = column;
  for (const auto& [at, column] : columns) {
    if (codes_.contains(column)) continue;
    const int count = at % 8 == 0 && columns.contains(at + 4) ? 2 : 1;
    Address entry = table.address();
    entry.base = fma(run.bits(at, 4 * count), U32(8), U32(entry.recorder, entry.base)).raw();
    const Vals<float> values = Ptr<float>(entry).load(count);
    for (int i = 0; i < count; ++i) codes_[columns.at(at + 4 * i)] = {values[i]};
  }
}

Unit::Affine Unit::affine(int column) const {
  const auto product = [&](FieldIndex inner, FieldIndex outer, float sign) {
    return fields_[inner].number(column / format_->group).value() * (fields_[outer].number(0).value() * sign);
  };
  const float bias = codes_.at(column).offset * codes_.at(column).unit;
  const F32 scale = product(kScale, kOuterScale, 1);
  const F32 min = format_->min ? product(kMin, kOuterMin, format_->min_sign) : 0.0F;
  return {scale, bias == 0 ? min : fma(scale, -bias, min), bias != 0 || format_->min};
}

F32 Unit::weight(int column) const {
  const BiasedNumber& code = codes_.at(column);
  if (format_->is_dense()) return code.value();
  const Affine group = affine(column);
  return fma(code.raw, group.scale * code.unit, group.shift);
}

F32 Unit::add_dot(F32 total, const Vals<float>& x) const {
  struct Group {
    int column = 0;
    std::map<float, F32> dots;  // by the codes' unit
    Vals<float> x;
  };
  std::map<int, Group> groups;
  auto value = x.begin();
  for (const auto& [column, code] : codes_) {
    if (format_->is_dense()) {
      total = fma(code.value(), *value++, total);
      continue;
    }
    Group& group = groups[column / format_->group];
    group.column = column;
    group.dots[code.unit] = fma(code.raw, *value, group.dots[code.unit]);
    group.x.push_back(*value++);
  }
  for (const auto& [index, group] : groups) {
    F32 dot = 0.0F;
    for (const auto& [unit, part] : group.dots) dot = fma(part, unit, dot);
    const Affine numbers = affine(group.column);
    total = fma(dot, numbers.scale, total);
    if (numbers.has_shift) total = fma(sum(group.x), numbers.shift, total);
  }
  return total;
}

}  // namespace bitmill::gpu::apple
