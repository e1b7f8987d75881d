#include "gpu/kernels/tiles/reader.h"

#include <bit>

#include "base/half.h"
#include "gpu/kernels/tiles/fields.h"

namespace bitmill::gpu {
namespace {

constexpr uint32_t kEachByte = 0x01010101;

F16x2 both(float value) { return HalfPair{float_to_f16(value) * 0x10001U}; }
F16x2 both(F32 value) { return pack_f16(value, value); }

}  // namespace

TileReader::TileReader(const TileLayout& layout, Bytes tile, U32 lane)
    : layout_(layout), planes_(layout.planes()), records_(layout.records()), tile_(tile), lane_(lane) {}

U32 TileReader::word(const Plane& plane, int index) {
  const int width = plane.vector_words();
  const int offset = plane.offset + index / width * width * 4 * kWarpSize;
  Vals<uint32_t>& words = loaded_[offset];
  if (words.empty()) words = ((tile_ + offset).as<uint32_t>() + lane_ * width).load(width);
  return words[index % width];
}

U32 TileReader::word(const Record& record, int index) {
  U32 result = 0;
  for (const Record::Piece& piece : record.pieces) {
    const int first = piece.first_byte - 4 * index;  // relative to the word
    if (first >= 4 || first + piece.bytes <= 0) continue;
    Vals<uint32_t>& words = loaded_[piece.offset];
    if (words.empty()) {
      const Bytes at = tile_ + piece.offset + lane_ / record.share * piece.bytes;
      words = piece.bytes >= 4   ? at.as<uint32_t>().load(piece.bytes / 4)
              : piece.bytes == 2 ? at.as<uint16_t>().load(1)
                                 : at.load(1);
    }
    result = result | (first <= 0 ? words[-first / 4] : words[0] << 8 * first);
  }
  return result;
}

int TileReader::byte_factor(int half) const {
  const int width = planes_[0].run.width;
  const bool in_place = planes_.size() == 1 && width < 8 && layout_.format().code.encoding == Encoding::integer;
  return in_place ? 1 << width * half : 1;
}

// `permute` looks up eight entries at a time, so two lookups and a choice by each code's top bit make sixteen.
U32 TileReader::table_bytes(int step, int half) {
  auto table = std::bit_cast<std::array<uint32_t, 4>>(layout_.format().code.table);
  for (uint32_t& entries : table) entries ^= 0x80 * kEachByte;
  const U32 codes = word(planes_[0], step);
  const U32 entry = (codes & 0x77777777) >> 16 * half;
  const U32 choice = ((codes >> 1 & 0x44444444) | 0x32103210) >> 16 * half;
  return permute(permute(table[0], table[1], entry), permute(table[2], table[3], entry), choice);
}

U32 TileReader::bytes(int step, int half) {
  if (layout_.format().code.encoding == Encoding::table) return table_bytes(step, half);
  U32 result = 0;
  for (const Plane& plane : planes_) {
    const int from = plane.run.position(8 * step + half);
    const int to = plane.first_bit + std::countr_zero(static_cast<unsigned>(byte_factor(half)));
    const int down = from % 32 - to;
    const U32 bits = word(plane, from / 32);
    result = result | ((down >= 0 ? bits >> down : bits << -down) & (((1U << plane.run.width) - 1) << to) * kEachByte);
  }
  return result;
}

/// Two adjacent float codes as stored; E4M3 ones as f16, which is exact and makes them 256 times too small.
U32 TileReader::float_pair(int column, int half) {
  const Plane& plane = planes_[0];
  if (plane.run.width == 16) return word(plane, plane.run.position(2 * column + half) / 32);
  const U32 spread = permute(bytes(column / 4, half), 0, column % 4 == 0 ? 0x1404 : 0x3424);
  return (spread & 0x80008000U) | (spread >> 1 & 0x3F803F80);
}

F32 TileReader::code(int column, int half) {
  const Field& field = layout_.format().code;
  if (layout_.has_byte_codes()) {
    const F32 byte = convert<float>(permute(bytes(column / 4, half), 0, 0x4440 | column % 4));
    return fma(byte, field.unit / static_cast<float>(byte_factor(half)),
               static_cast<float>(-layout_.code_bias()) * field.unit);
  }
  const U32 pair = float_pair(column & ~1, half);
  if (field.encoding == Encoding::bf16) return unpack_bf16(pair, column % 2);
  return unpack_f16(pair, column % 2) * (field.encoding == Encoding::e4m3 ? 256.0F : 1.0F);
}

F32 TileReader::number(const Field& field, int half, int group) {
  for (const Record& record : records_) {
    for (const Record::Entry& entry : record.entries) {
      if (entry.field != &field || entry.half != half || entry.group != group) continue;
      const int first = entry.bit % 32;
      const U32 low = word(record, entry.bit / 32);
      if (first + field.bits() <= 32) return field_value(field, low, first);
      return field_value(field, low >> first | word(record, entry.bit / 32 + 1) << (32 - first));
    }
  }
  return 1.0F;
}

F32 TileReader::scale(int half, int group) {
  const Format& f = layout_.format();
  const F32 outer = number(f.outer_scale, half);
  return outer * number(f.scale, half, group);
}

F32 TileReader::min(int half, int group) {
  const Format& f = layout_.format();
  if (!f.min) return 0.0F;
  const F32 outer = number(f.outer_min, half) * f.min_sign;
  return outer * number(f.min, half, group);
}

F16x2 TileReader::weight_pair(int column, int half, U32 exponents) {
  const Format& f = layout_.format();
  if (f.code.encoding == Encoding::f16) return bitcast<HalfPair>(float_pair(column, half));
  if (f.code.encoding == Encoding::bf16) return pack_f16(code(column, half), code(column + 1, half));
  const int group = column / layout_.group_cols();
  if (!layout_.has_byte_codes()) return bitcast<HalfPair>(float_pair(column, half)) * both(scale(half, group) * 256.0F);

  // A byte under the exponent of 1,024 is the f16 1,024 + byte. The first fma turns that, exactly, into the code over
  // `range`. The scale is then about as large as the weights, and so not subnormal unless they are.
  const int largest = f.code.encoding == Encoding::table ? std::abs(*std::ranges::min_element(f.code.table))
                                                         : (1 << f.code.bits()) - 1 - layout_.code_bias();
  const auto range = static_cast<float>(std::bit_floor(static_cast<unsigned>(largest)));
  const float step = 1 / (range * static_cast<float>(byte_factor(half)));
  const U32 biased = permute(bytes(column / 4, half), exponents, column % 4 == 0 ? 0x4140 : 0x4342);
  // Codes with a min count from their middle. From 0, the two terms are larger than their sum, and so are their errors.
  const float middle = f.min ? 1 : static_cast<float>(layout_.code_bias()) / range;
  const F16x2 codes = fma(bitcast<HalfPair>(biased), both(step), both(-1024 * step - middle));
  const F32 factor = scale(half, group) * (range * f.code.unit);
  return f.min ? fma(codes, both(factor), both(min(half, group) + factor)) : codes * both(factor);
}

Vals<uint32_t> TileReader::fragment(int step, ir::MmaKind kind, U32 exponents) {
  Vals<uint32_t> registers;
  for (int i = 0; i < 4; ++i) {
    const int column = 4 * step + i / 2 * 2;
    registers.push_back(kind == ir::MmaKind::bf16 ? float_pair(column, i % 2)
                                                  : bitcast<uint32_t>(weight_pair(column, i % 2, exponents)));
  }
  return registers;
}

}  // namespace bitmill::gpu
