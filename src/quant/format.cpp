#include "quant/format.h"

#include <algorithm>
#include <bit>
#include <cctype>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "base/half.h"

namespace bitmill {
namespace {

uint32_t read_run(const BitRun& run, const std::byte* block, int index) {
  const int first = run.position(index);
  uint64_t window = 0;
  for (int byte = (first + run.width - 1) / 8; byte >= first / 8; --byte) {
    window = window << 8 | static_cast<uint64_t>(block[byte]);
  }
  return static_cast<uint32_t>(window >> first % 8 & ((uint64_t{1} << run.width) - 1));
}

void write_run(const BitRun& run, std::byte* block, int index, uint32_t bits) {
  const int first = run.position(index);
  uint64_t window = (bits & ((uint64_t{1} << run.width) - 1)) << first % 8;
  for (int byte = first / 8; window != 0; ++byte, window >>= 8) block[byte] |= static_cast<std::byte>(window);
}

/// A byte is a fraction of 256 with five digits. TQ1_0 stripes them over 32 bytes, then 16, and four digits over 4.
uint32_t read_trit(const std::byte* bytes, int index) {
  constexpr std::array<uint32_t, 5> kPowers{1, 3, 9, 27, 81};
  const int first = index < 160 ? 0 : index < 240 ? 32 : 48;
  const int lanes = index < 160 ? 32 : index < 240 ? 16 : 4;
  const int within = index - 5 * first;
  return (static_cast<uint32_t>(bytes[first + within % lanes]) * kPowers[within / lanes] & 0xFFU) * 3 >> 8;
}

float e4m3_to_float(uint32_t bits) {
  if ((bits & 0x7FU) == 0x7FU) return std::numeric_limits<float>::quiet_NaN();
  return 256 * f16_to_float(static_cast<uint16_t>((bits & 0x80U) << 8 | (bits & 0x7FU) << 7));
}

template <class Predicate>
const Format* find_where(Predicate matches) {
  const auto formats = all_formats();
  const auto found = std::ranges::find_if(formats, matches);
  return found == formats.end() ? nullptr : &*found;
}

}  // namespace

uint32_t Field::read(const std::byte* block, int index) const {
  if (encoding == Encoding::trits) return read_trit(block + low.offset / 8, index);
  uint32_t bits = 0;
  for (int piece = 0; piece < pieces; ++piece) bits |= read_run(low, block, index + piece) << piece * low.width;
  return high.width == 0 ? bits : bits | read_run(high, block, index) << low.width;
}

void Field::write(std::byte* block, int index, uint32_t bits) const {
  invariant(pieces == 1 && encoding != Encoding::trits, "this field can only be read");
  write_run(low, block, index, bits);
  if (high.width > 0) write_run(high, block, index, bits >> low.width);
}

float Field::value(uint32_t bits) const {
  switch (encoding) {
    case Encoding::trits:
    case Encoding::integer: return static_cast<float>(static_cast<int>(bits) - bias);
    case Encoding::odd: return static_cast<float>(2 * bits + 1);
    case Encoding::twos_complement: return static_cast<float>(static_cast<int8_t>(bits));
    case Encoding::codebook:  // of one weight's digit and sign
    case Encoding::table: return static_cast<float>(table[bits]) * unit;
    case Encoding::e4m3: return e4m3_to_float(bits);
    case Encoding::e8m0: return std::ldexp(1.0F, static_cast<int>(bits) - 127);
    case Encoding::f16: return f16_to_float(static_cast<uint16_t>(bits));
    case Encoding::bf16: return bf16_to_float(static_cast<uint16_t>(bits));
    case Encoding::f32: return std::bit_cast<float>(bits);
    case Encoding::signs:
    case Encoding::none: break;
  }
  broken_invariant("this field is not a number");
}

uint32_t Field::signs(uint32_t bits) const {
  if (low.width == 1) return bits * 0xFF;
  return low.width == 7 ? bits | (std::popcount(bits) & 1U) << 7 : bits;
}

bool Format::has_integer_codes() const {
  using enum Encoding;
  return code.encoding == integer || code.encoding == twos_complement || code.encoding == table ||
         code.encoding == codebook;
}

int Format::weights_of(const Field& field) const {
  if (&field == &code) return code.codebook != nullptr ? code.codebook->width : 1;
  if (&field == &sign) return sign_group;
  return &field == &scale || &field == &min ? group : block;
}

const Format* find_format(std::string_view name) {
  const auto same_letter = [](unsigned char a, unsigned char b) { return std::tolower(a) == std::tolower(b); };
  return find_where([&](const Format& f) { return std::ranges::equal(f.name, name, same_letter); });
}

const Format* find_gguf_format(int gguf_type) {
  return find_where([&](const Format& f) { return gguf_type >= 0 && f.gguf_type == gguf_type; });
}

const Format* find_mlx_affine_format(int bits, int group, Encoding scales) {
  return find_where([&](const Format& f) {
    return f.min.stream == 2 && !f.has_zero_points && f.code.bits() == bits && f.group == group &&
           f.scale.encoding == scales;
  });
}

}  // namespace bitmill
