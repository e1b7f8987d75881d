#include "gpu/kernels/weights/decoder.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/error.h"
#include "base/half.h"
#include "gpu/kernels/common/math.h"

namespace bitmill::gpu {
namespace {

/// What takes a scale of eight bits to the top of f16's range.
constexpr float kInnerScale = 256;

/// From the high byte of each half.
U32 e4m3_as_f16(U32 pair) { return (pair & 0x80008000U) | (pair >> 1 & 0x3F803F80); }

F16x2 both(float value) { return HalfPair{float_to_f16(value) * 0x10001U}; }
F16x2 both(F32 value) { return pack_f16(value, value); }

unsigned largest_byte(const Field& code) {
  const bool listed = code.encoding == Encoding::table || code.encoding == Encoding::codebook;
  return listed ? std::ranges::max(code.table) + byte_bias(code) : low_bits(code.bits());
}

// Three ways from an integer to a float, none of which takes the slow conversion.

/// NVIDIA's: a permute puts the byte into the mantissa of a power of two, as high as it fits.
BiasedNumber byte_in_mantissa(const Field& code, const BitsAt& at) {
  const int byte = at.first / 8;
  const int factor = 1 << at.first % 8;
  const bool narrow = largest_byte(code) * factor < 128;
  const float power = narrow ? 0x1p7F : 0x1p15F;
  const int selector = narrow ? 0x7044 | byte << 8 : 0x7404 | byte << 4;
  return {bitcast<float>(permute(at.word, std::bit_cast<uint32_t>(power), selector)),
          power + static_cast<float>(byte_bias(code) * factor), code.unit / static_cast<float>(factor)};
}

/// For a code that may cross bytes: it is masked where it lies, under the exponent that makes its bits units.
BiasedNumber bits_in_mantissa(const Field& code, const BitsAt& at) {
  const auto power = static_cast<float>(1 << (23 - at.first));
  return {bitcast<float>((at.word & low_bits(code.bits()) << at.first) | std::bit_cast<uint32_t>(power)),
          power + static_cast<float>(code.bias)};
}

/// Apple's GPUs lack the permute, but widen an f16 for free. So two codes at a time are masked where they lie, and read
/// as subnormal f16s.
BiasedNumber as_subnormal(const Field& code, const BitsAt& at) {
  const int low = at.first % 8;
  const U32 pair = at.word >> (at.first & 8) & (low_bits(code.bits()) << low) * 0x10001U;
  const float unit = std::ldexp(1.0F, 24 - low);
  return {unpack_f16(pair, at.first / 16), static_cast<float>(byte_bias(code)) / unit, unit};
}

/// As IQ4's: the first eight entries are negative, and the rest are not.
bool is_ascending_table(const Field& code) {
  return code.encoding == Encoding::table && std::ranges::is_sorted(code.table) && code.table[0] > -128 &&
         code.table[7] < 0 && code.table[8] >= 0;
}

BiasedNumber without_offset(const BiasedNumber& number) { return {number.raw - number.offset, 0, number.unit}; }

}  // namespace

int terms_bias(const Field& code) { return is_ascending_table(code) ? 255 : byte_bias(code); }

bool has_inner_pairs(const Format& format) {
  if (!format.outer_scale) return false;
  const Field& scale = format.scale;
  const int largest = scale.encoding == Encoding::odd ? 2 << scale.bits() : (1 << scale.bits()) - byte_bias(scale);
  const auto bias = static_cast<unsigned>(byte_bias(format.code));
  return bias == 0 || (bias >> std::countr_zero(bias)) * largest <= 2048;
}

float inner_unit(const Format& format) { return format.code.unit / (kInnerScale * kSubnormalUnit); }

float largest_code(const Format& format) {
  const Field& code = format.code;
  if (code.encoding == Encoding::e4m3) return 448;
  return code.unit *
         static_cast<float>(std::max(byte_bias(code), static_cast<int>(largest_byte(code)) - byte_bias(code)));
}

Decoder::Decoder(std::unique_ptr<BitSource> source, const DecodeContext& context)
    : format_(&source->format()), source_(std::move(source)), context_(context) {}

// Floats and scales.

BiasedNumber Decoder::number(const Field& field, const BitsAt& at) const {
  const auto as_float = [](U32 integer) { return convert<float>(bitcast<int32_t>(integer)); };
  switch (field.encoding) {
    case Encoding::integer: return {convert<float>(bitcast<int32_t>(at.extract(field.bits())) - field.bias)};
    case Encoding::odd: return {fma(as_float(at.extract(field.bits())), 2.0F, 1.0F)};
    case Encoding::twos_complement:
      if (context_.is_apple()) return {convert<float>(bitcast<int32_t>(at.word << (24 - at.first)) >> 24)};
      return {as_float(permute(at.word, 0, at.first / 8 * 0x1111 | 0x8880))};
    case Encoding::e4m3:
      return {unpack_f16(e4m3_as_f16(at.first % 16 == 0 ? at.word << 8 : at.word), at.first / 16), 0, kE4m3Unit};
    case Encoding::e8m0: return {bitcast<float>(max(at.extract(8) << 23, 1 << 22))};  // the least is subnormal
    case Encoding::f16: return {unpack_f16(at.word, at.first / 16)};
    case Encoding::bf16: return {unpack_bf16(at.word, at.first / 16)};
    case Encoding::f32: return {bitcast<float>(at.word)};
    default: broken_invariant("this field is neither a float nor a scale");
  }
}

BiasedNumber Decoder::factor(const Field& field, int column) {
  return field ? number(field, source_->find(field, column)) : BiasedNumber{1.0F};
}

F32 Decoder::outer_scale() {
  const F32 matrix = source_->matrix_scale();
  return factor(format_->outer_scale, 0).value() * matrix;
}

F32 Decoder::outer_min() {
  const F32 matrix = source_->matrix_scale();
  return factor(format_->outer_min, 0).value() * (matrix * format_->min_sign);
}

F32 Decoder::scale(int column) {
  const F32 outer = outer_scale();
  return outer * factor(format_->scale, column).value();
}

F32 Decoder::min(int column) {
  if (!format_->min) return 0.0F;
  const F32 outer = format_->has_zero_points ? -scale(column) : outer_min();
  return outer * factor(format_->min, column).value();
}

// Integer codes as bytes.

BitsAt Decoder::bytes(int column) {
  const Field& code = format_->code;
  if (code.encoding == Encoding::table) return table_bytes(column);
  if (code.encoding == Encoding::codebook) return codebook_bytes(column);
  const BitsAt at = source_->find(code, column);
  if (at.masked) return at;
  return {at.word >> at.first % 8 & low_bits(code.bits()) * kEachByte, at.first & ~7, true};
}

// Four nibbles are the selector of a permute, which looks up eight entries. It takes two of those to make sixteen.
BitsAt Decoder::table_bytes(int column) {
  const std::array<uint32_t, 4> table = byte_table(format_->code);
  const BitsAt at = source_->find(format_->code, column);
  const int down = at.first & 16;
  const int first = at.first % 16 * 2;
  if (largest_byte(format_->code) < 128) {
    // A nibble's top bit asks for its entry's sign, which is 0. So each permute gives 0 for the other's codes.
    const U32 lower = permute(table[0], table[1], at.word >> down);
    return {lower + permute(table[2], table[3], (at.word ^ 8 * kEachNibble) >> down), first, true};
  }
  // Otherwise a third permute chooses by each code's top bit.
  const U32 index = (at.word & 7 * kEachNibble) >> down;
  const U32 choice = ((at.word >> 1 & 4 * kEachNibble) | 0x32103210) >> down;
  return {permute(permute(table[0], table[1], index), permute(table[2], table[3], index), choice), first, true};
}

// A permute looks up eight entries, and where a nibble's top bit is set it gives the entry's sign instead: 0 or 255.
// With the nibbles inverted for the second eight, each permute so gives a constant for the other's codes. That is 0 for
// a table within 7 bits. In an ascending one the first eight give 255, which serves as the bias of the second.
Vals<uint32_t> Decoder::byte_terms(int column) {
  const Field& code = format_->code;
  const bool ascending = is_ascending_table(code);
  if (code.encoding != Encoding::table || (!ascending && largest_byte(code) >= 128)) return {bytes(column).word};
  std::array<uint32_t, 4> table{};
  for (int i = 0; i < 16; ++i) {
    const int place = i < 8 ? i : 23 - i;
    table[place / 4] |= static_cast<uint32_t>(code.table[i] + (ascending && i >= 8 ? 0 : terms_bias(code)))
                        << place % 4 * 8;
  }
  // In a selector's 16 bits this is -1. A multiply-add runs beside the permutes, where logic would share their unit.
  const U32 minus_one = 0x5A5AFFFFU;
  const BitsAt at = source_->find(code, column);
  const U32 selector = at.word >> (at.first & 16);
  return {permute(context_.held(table[0]), table[1], selector),
          permute(context_.held(table[2]), table[3], fma(selector, minus_one, minus_one))};
}

U32 Decoder::entry(int column) {
  const int first = column - column % format_->code.codebook->width;
  if (!entries_.contains(first)) entries_[first] = context_.entry(source_->find(format_->code, first));
  return entries_[first];
}

BitsAt Decoder::codebook_bytes(int column) {
  const Field& code = format_->code;
  const std::array<uint32_t, 4> table = byte_table(code);
  // Two bits of digit and the sign pick one of eight values, which is one permute.
  if (code.codebook->digit_bits <= 2) {
    const U32 nibbles = entry(column) | source_->sign_nibbles(column & ~7, 2);
    return {permute(context_.held(table[0]), table[2], nibbles >> column % 8 / 4 * 16), column % 4 * 8, true};
  }
  // Else the sign negates, which takes a byte from twice the bias. A permute spreads each sign over its byte.
  const U32 positive = context_.entries_are_bytes() ? entry(column) : permute(table[0], table[1], entry(column));
  const BitsAt signs = source_->sign_bytes(column & ~3);
  const U32 negated = permute(signs.word << (7 - signs.first), 0, 0xBA98);
  const uint32_t sum = 2 * byte_bias(code) * kEachByte;
  const bool never_borrows = ((table[0] | table[1]) & ~sum) == 0;
  const U32 change = never_borrows ? U32(sum) : positive ^ (sum - positive);
  return {positive ^ (negated & change), column % 4 * 8, true};
}

// Codes and weights as f32.

F32 Decoder::look_up_pair(int column) {
  BitsAt byte;
  if (const Codebook* book = format_->code.codebook) {
    const int first = column & ~7;
    const U32 digits = book->width == 8 ? entry(first) : entry(first) | entry(first + 4) << 16;
    byte = BitsAt{digits | source_->sign_nibbles(first, 3), column % 8 * 4}.own_byte();
  } else {
    byte = source_->code_byte(column);
  }
  Vals<float>& pair = pairs_[byte.word.raw()];
  if (pair.empty()) pair = context_.pair(byte.word);
  return pair[byte.first / 4];
}

BiasedNumber Decoder::code(int column) {
  const Field& field = format_->code;
  if (!format_->has_integer_codes()) return number(field, source_->find(field, column));
  if (context_.has_pair_table()) return {look_up_pair(column)};
  if (field.encoding == Encoding::integer || field.encoding == Encoding::twos_complement) {
    const BitsAt at = source_->find(field, column);
    if (!at.masked && 8 % field.bits() != 0) return without_offset(bits_in_mantissa(field, at));
    if (context_.is_apple()) return as_subnormal(field, at);
  }
  // Leaving the offset in saves an instruction a weight, but costs digits if it dwarfs the codes.
  const BiasedNumber biased = byte_in_mantissa(field, bytes(column));
  const bool keeps_offset = biased.offset < 256 && largest_byte(field) >= 15 && !context_.is_apple();
  return keeps_offset ? biased : without_offset(biased);
}

/// Such that weight = scale * code.unit * code.raw + shift. It is the same for a whole group.
F32 Decoder::shift(int column, const BiasedNumber& code) {
  return code.offset == 0 ? min(column) : fma(scale(column), -code.offset * code.unit, min(column));
}

F32 Decoder::weight(int column) {
  const BiasedNumber biased = code(column);
  // On Apple's GPUs an offset is the format's own small bias, whose product with the scale is exact.
  if (context_.is_apple()) return fma(biased.raw, scale(column) * biased.unit, shift(column, biased));
  return fma(scale(column), biased.value(), min(column));
}

// The sums of x are the same for every row, and the language works them out once.
F32 Decoder::add_dot(F32 total, std::span<const int> columns, const Vals<float>& x) {
  if (format_->is_dense()) {
    for (size_t i = 0; i < columns.size(); ++i) total = fma(code(columns[i]).value(), x[i], total);
    return total;
  }
  for (size_t i = 0; i < columns.size();) {
    const int first = columns[i];
    std::map<float, F32> dots;  // by the codes' unit
    Vals<float> group_x;
    for (; i < columns.size() && columns[i] / format_->group == first / format_->group; ++i) {
      const BiasedNumber biased = code(columns[i]);
      dots[biased.unit] = fma(biased.raw, x[i], dots[biased.unit]);
      group_x.push_back(x[i]);
    }
    F32 dot = 0.0F;
    for (const auto& [unit, part] : dots) dot = fma(part, unit, dot);
    total = fma(dot, scale(first), total);
    if (format_->min || code(first).offset != 0) total = fma(sum(group_x), shift(first, code(first)), total);
  }
  return total;
}

// Weights as f16.

F16x2 Decoder::f16_pair(int column, F32 multiplier, U32 exponents) {
  const Field& field = format_->code;
  if (field.encoding == Encoding::f16) return bitcast<HalfPair>(stored_pair(column));
  if (format_->is_dense()) {
    const F32 low = code(column).value() * multiplier;
    return pack_f16(low, code(column + 1).value() * multiplier);
  }
  if (field.encoding == Encoding::e4m3) return e4m3_pair(column) * both(scale(column) * (multiplier * kE4m3Unit));

  // A byte under the exponent of 1,024 is the f16 1,024 + byte. The first fma turns that, exactly, into the code over
  // `range`. The scale is then about as large as the weights, and so not subnormal unless they are.
  const BitsAt at = bytes(column);
  const auto range = static_cast<float>(std::bit_floor(largest_byte(field) - byte_bias(field)));
  const float step = 1 / (range * static_cast<float>(1 << at.first % 8));
  const std::optional<U32> pair = source_->code_pair(column);
  const U32 biased =
      pair ? *pair | (exponents & 0xFF00FF00U) : permute(at.word, exponents, at.first < 16 ? 0x4140 : 0x4342);
  // Codes with a min count from their middle. From 0, the two terms are larger than their sum, and so are their errors.
  const float middle = format_->min ? 1 : static_cast<float>(byte_bias(field)) / range;
  const F16x2 codes = fma(bitcast<HalfPair>(biased), both(step), both(-1024 * step - middle));
  const F32 size = scale(column) * (multiplier * (range * field.unit));
  return format_->min ? fma(codes, both(size), both(min(column) * multiplier + size)) : codes * both(size);
}

// A permute widens each byte with its sign, which so reaches the top of its half when the rest moves up.
F16x2 Decoder::e4m3_pair(int column) {
  const BitsAt at = source_->find(format_->code, column);
  return bitcast<HalfPair>(permute(at.word, 0, at.first == 0 ? 0x9180 : 0xB3A2) << 7 & 0xBF80BF80U);
}

U32 Decoder::min_pair(int column) {
  const auto bits = [&](int at) { return source_->find(format_->min, at).extract(format_->min.bits()); };
  return fma(bits(column + format_->group), 0x10000, bits(column));
}

// A byte is a subnormal f16 as it stands, which the hardware multiplies at full speed.
F16x2 Decoder::inner_pair(int column) {
  const BitsAt at = bytes(column);
  const std::optional<U32> pair = source_->code_pair(column);
  const F16x2 codes = bitcast<HalfPair>(pair ? *pair : permute(at.word, 0, at.first < 16 ? 0x4140 : 0x4342));
  const auto excess = static_cast<float>(1 << at.first % 8);
  const F16x2 size = both(factor(format_->scale, column).value() * (kInnerScale / excess));
  const float bias = static_cast<float>(byte_bias(format_->code)) * excess;
  return bias == 0 ? codes * size : fma(codes, size, size * both(-bias * kSubnormalUnit));
}

}  // namespace bitmill::gpu
