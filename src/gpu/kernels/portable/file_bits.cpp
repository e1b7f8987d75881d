#include "gpu/kernels/portable/file_bits.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"

namespace bitmill::gpu {
namespace {

constexpr uint32_t kEveryByte = 0x01010101;
constexpr int kDigits = 8;

constexpr uint32_t ones(int count) { return (1U << count) - 1; }

/// Puts a byte into the mantissa of a power of two, as high as it fits, which takes the place of a slow conversion.
BiasedNumber byte_as_float(U32 bytes, int byte, int width, int bias) {
  const float power = width < 8 ? 0x1p7F : 0x1p15F;
  const int selector = width < 8 ? 0x7044 | byte << 8 : 0x7404 | byte << 4;
  return {bitcast<float>(permute(bytes, std::bit_cast<uint32_t>(power), selector)), power + static_cast<float>(bias)};
}

/// The largest size, up to `bytes`, such that the varying digits move an element only within an aligned granule of
/// that size, or by whole granules.
int granule_bytes(const BitRun& run, const Elements& elements, int bytes) {
  for (; bytes > 0; bytes /= 2) {
    int reach = 0;
    for (int d = 0; d < kDigits; ++d)
      reach += static_cast<int>(elements.varying >> d & 1) * (run.strides[d] % (8 * bytes));
    const auto stays = [&](int i) { return run.position(i) % (8 * bytes) + reach + run.width <= 8 * bytes; };
    if (reach == 0 || std::ranges::all_of(elements.fixed, stays)) return bytes;
  }
  broken_invariant("a run of bits crosses bytes at a place that varies between threads");
}

}  // namespace

const Vals<uint32_t>& BlockBytes::piece(U32 base, int offset, int size) {
  Vals<uint32_t>& piece = pieces_[{base.raw(), offset, size}];
  if (piece.empty()) {
    const Bytes at = start_ + base + offset;
    piece = size == 1 ? at.load(1) : size == 2 ? at.as<uint16_t>().load(1) : at.as<uint32_t>().load(size / 4);
  }
  return piece;
}

LoadedRun::LoadedRun(BlockBytes& block, const BitRun& run, const Elements& elements)
    : run_(run), part_bytes_(granule_bytes(run, elements, std::min(block.alignment(), 4))) {
  const int part_bits = 8 * part_bytes_;
  origin_ = run.offset / part_bits * part_bits;
  int piece_bytes = part_bytes_ < 4 ? part_bytes_ : block.alignment();
  U32 base = 0;
  int reach = 0;
  for (int d = 0; d < kDigits; ++d) {
    if ((elements.varying >> d & 1) == 0) continue;
    const U32 digit = elements.index >> d & 1;
    const int bytes = run.strides[d] / part_bits * part_bytes_;
    base = base + digit * bytes;
    reach += bytes;
    shift_ = shift_ + digit * (run.strides[d] % part_bits);
    piece_bytes = std::gcd(piece_bytes, bytes);
  }
  for (const int element : elements.fixed) {
    const int first = run.position(element);
    for (int part = first / part_bits; part <= (first + run.width - 1) / part_bits; ++part) {
      const int byte = part * part_bytes_;
      U32& loaded = parts_[part - origin_ / part_bits];
      const int within = byte % block.alignment();
      if (block.selects() && part_bytes_ == 4 && within + reach < block.alignment()) {
        const Vals<uint32_t>& words = block.piece(0, byte - within, block.alignment());
        loaded = words[within / 4];
        for (int at = piece_bytes; at <= reach; at += piece_bytes)
          loaded = select(base == at, words[(within + at) / 4], loaded);
      } else {
        loaded = block.piece(base, byte - byte % piece_bytes, piece_bytes)[byte % piece_bytes / 4];
      }
    }
  }
}

U32 LoadedRun::word(int index, int bits) const {
  const int count = 4 / part_bytes_;
  U32 word = 0;
  for (int i = 0; i < count; ++i) {
    // A multiply-add, because shifts and logic run at half its rate and the rest of decoding is made of them.
    if (const auto part = parts_.find(index * count + i); part != parts_.end()) {
      word = fma(part->second, U32(1U << (8 * part_bytes_ * i)), word);
    }
  }
  return bits < 0 ? word >> shift_ << -bits : word >> (shift_ + bits);
}

U32 LoadedRun::bits(int position, int width) const {
  const int first = position % (8 * part_bytes_);
  const U32 moved = parts_.at(position / (8 * part_bytes_)) >> (shift_ + first);
  return first + width == 8 * part_bytes_ ? moved : moved & ones(width);
}

LoadedField::LoadedField(const Field& field, BlockBytes& block, const Elements& elements) : field_(&field) {
  if (field) low_ = LoadedRun(block, field.low, elements);
  if (field.high.width > 0) high_ = LoadedRun(block, field.high, elements);
}

/// A word in which the element is the byte that its low bits came from, and its neighbours are the other bytes.
U32 LoadedField::unsigned_bytes(int element) const {
  const BitRun& high = field_->high;
  const int width = field_->low.width;
  const int at = low_.position(element);
  const U32 low_bits = low_.word(at / 32, at % 8) & ones(width) * kEveryByte;
  if (high.width == 0) return low_bits;
  const int byte = at % 32 / 8;
  const int from = high_.position(element);
  if (high.width == 1 && high.strides[0] == 1 && from % 4 == byte) {
    // Four adjacent bits, which a multiplication sends to four bytes.
    const U32 nibble = high_.word(from / 32, from % 32 - byte) & 0xF;
    return low_bits | (nibble * (0x00204081U << width) & kEveryByte << width);
  }
  return low_bits | (high_.word(from / 32, from % 32 - 8 * byte - width) & (ones(high.width) << width) * kEveryByte);
}

/// Masks the bits where they lie in a window that starts on a half word, under the exponent that makes them units.
BiasedNumber LoadedField::unaligned_integer(int element) const {
  const int at = low_.position(element);
  const U32 window = at % 32 < 16 ? low_.word(at / 32) : permute(low_.word(at / 32), low_.word(at / 32 + 1), 0x5432);
  const auto power = static_cast<float>(1 << (23 - at % 16));
  return {bitcast<float>((window & ones(field_->low.width) << at % 16) | std::bit_cast<uint32_t>(power)),
          power + static_cast<float>(field_->bias)};
}

/// Four nibbles at a time are the selector of a byte permutation: once for each half of the table, once to choose.
BiasedNumber LoadedField::table_entry(int element) const {
  std::array<uint32_t, 4> table{};
  const auto [least, most] = std::ranges::minmax(field_->table);
  for (int i = 0; i < 16; ++i) table[i / 4] |= static_cast<uint32_t>(field_->table[i] - least) << (i % 4 * 8);
  const int at = low_.position(element);
  const U32 codes = low_.word(at / 32);
  const U32 entry = (codes & 0x77777777) >> (at & 16);
  const U32 half = ((codes >> 1 & 0x44444444) | 0x32103210) >> (at & 16);
  const U32 bytes = permute(permute(table[0], table[1], entry), permute(table[2], table[3], entry), half);
  BiasedNumber number =
      byte_as_float(bytes, at % 16 / 4, static_cast<int>(std::bit_width(static_cast<unsigned>(most - least))), -least);
  number.unit = field_->unit;
  return number;
}

BiasedNumber LoadedField::number(int element) const {
  if (!*field_) return {1.0F};
  const int at = low_.position(element);
  const int byte = at % 32 / 8;
  const U32 word = low_.word(at / 32);
  switch (field_->encoding) {
    case Encoding::integer:
      if (8 % field_->low.width != 0) return unaligned_integer(element);
      return byte_as_float(unsigned_bytes(element), byte, field_->bits(), field_->bias);
    case Encoding::twos_complement: return byte_as_float(word ^ 0x80 * kEveryByte, byte, 8, 128);
    case Encoding::table: return table_entry(element);
    case Encoding::e4m3: {
      // With one more bit of exponent it is an f16 that is 256 times too small.
      const U32 pair = byte % 2 == 0 ? word << 8 : word;
      return {unpack_f16((pair & 0x80008000U) | (pair >> 1 & 0x3F803F80), byte / 2), 0, 256};
    }
    case Encoding::e8m0: return {bitcast<float>(max((word >> 8 * byte & 0xFF) << 23, U32(1 << 22)))};
    case Encoding::f16: return {unpack_f16(word, byte / 2)};
    case Encoding::bf16: return {unpack_bf16(word, byte / 2)};
    case Encoding::f32: return {bitcast<float>(word)};
    default: break;
  }
  broken_invariant("unknown encoding");
}

}  // namespace bitmill::gpu
