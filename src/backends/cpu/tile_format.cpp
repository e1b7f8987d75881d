#include "backends/cpu/tile_format.h"

#include <bit>
#include <map>
#include <vector>

#include "base/error.h"
#include "base/sizes.h"

namespace bitmill::cpu {
namespace {

/// Three bits would cross the lanes' words.
int scale_bits_of(const Format& f) { return f.scale.bits() == 3 ? 4 : f.scale.bits(); }

/// Byte b of an entry gets weight b's table code in its low nibble, and weight 4 + b's in its high one.
std::vector<uint32_t> unit_entries(const Format& f) {
  std::vector<uint32_t> entries;
  for (uint32_t sign = 0; sign < (f.sign.bits() == 1 ? 2U : 1U); ++sign) {
    for (const uint32_t digits : f.code.codebook->entries) {
      uint32_t word = sign * 0x88888888U;
      for (int i = 0; i < 8; ++i) word |= (digits >> 4 * i & 7) << (i % 4 * 8 + i / 4 * 4);
      entries.push_back(word);
    }
  }
  return entries;
}

struct Entries {
  std::vector<uint32_t> words;
  std::vector<uint16_t> halves;

  explicit Entries(const Format& f) : words(unit_entries(f)) {
    constexpr size_t kMostShort = 1024;  // a lookup by permutes takes time in proportion
    const Codebook& book = *f.code.codebook;
    if (words.size() > kMostShort || f.sign.bits() == 1 || book.width * book.digit_bits > 16) return;
    for (const uint32_t word : words) halves.push_back((word & 0xFFFF) | word >> 16 << 16 / book.width);
  }
};

TileFormat::Indices indices_of(const Format& f) {
  static const auto all = [] {
    std::map<const Format*, Entries> found;
    for (const Format& format : all_formats()) {
      if (format.code.codebook != nullptr) found.emplace(&format, format);
    }
    return found;
  }();
  const bool whole_sign = f.sign.bits() == 1;
  const Entries& entries = all.at(&f);
  return {f.code.codebook->width, f.code.bits() + (whole_sign ? 1 : 0) - 8, f.sign && !whole_sign, entries.words.data(),
          entries.halves.empty() ? nullptr : entries.halves.data()};
}

/// The limits of the kernels, which every format so far is within.
bool fits_tiles(const Format& f) {
  const int bits = scale_bits_of(f);
  const bool like_scale = !f.min || f.has_zero_points || (f.min.encoding == f.scale.encoding && f.min.bits() == bits);
  const bool packable = bits >= 8 || ((bits == 4 || bits == 6) && f.block == kChunkCols && f.group <= kUnitCols);
  if (f.scale.encoding == Encoding::odd && (bits != 4 || !f.outer_scale || f.min)) return false;
  return f.is_dense() || (kChunkCols % f.block == 0 && f.group * kMaxGroups >= kChunkCols && like_scale && packable &&
                          (!f.outer_scale || (f.block == kChunkCols && f.outer_scale.encoding == Encoding::f16)));
}

/// Dot products take unsigned weights, so codes are shifted up to start at 0, except where full bytes must be signed.
void choose_bytes(TileFormat& tile, bool signed_full_bytes) {
  const Field& code = tile.format->code;
  if (tile.has_table) {
    const auto [lowest, highest] = std::ranges::minmax(code.table);
    tile.byte_bits = highest - lowest < 32 ? 5 : highest - lowest < 128 ? 7 : 8;
    tile.input.bias = tile.byte_bits == 8 && signed_full_bytes ? 0 : -lowest;
    for (size_t i = 0; i < tile.table.size(); ++i) tile.table[i] = code.table[i] + tile.input.bias;
  } else if (tile.code_bits == 8 && signed_full_bytes != (code.encoding == Encoding::twos_complement)) {
    tile.flip = 0x80;
    tile.input.bias = code.bias + (signed_full_bytes ? -128 : 128);
  } else {
    tile.input.bias = code.bias;
  }
  tile.signed_bytes = tile.byte_bits == 8 && signed_full_bytes;
}

/// Finds every `step`th element of a field that has `per_block` in a block.
template <int Count>
TileFormat::Positions<Count> locate(const TileFormat& tile, const Field& field, int per_block, int step) {
  const Format& f = *tile.format;
  TileFormat::Positions<Count> positions;
  for (int index = 0; field && index < kChunkCols / f.block * per_block; index += step) {
    const int block = 32 * tile.stream_words[field.stream] + 8 * (index / per_block) * f.block_bytes[field.stream];
    positions.low[index / step] = block + field.low.position(index % per_block);
    positions.high[index / step] = block + field.high.position(index % per_block);
  }
  return positions;
}

}  // namespace

TileFormat::TileFormat(const Format& described, VectorShape shape)
    : format(&described),
      lanes(shape.lanes),
      code_bits(described.code.codebook != nullptr ? 4 : described.code.bits()),
      byte_bits(code_bits),
      has_table(described.code.encoding == Encoding::table || described.code.codebook != nullptr),
      scale_bits(scale_bits_of(described)),
      outer_bytes(lanes * (described.outer_scale.bits() + described.outer_min.bits()) / 8),
      unit_bytes(lanes * kUnitCols * code_bits / 8),
      group_shift_(std::countr_zero(static_cast<unsigned>(described.group))),
      group_bits_(scale_bits + described.min.bits()),
      packed_scales_(described.scale.bits() < 8) {
  const Format& f = described;
  if (!fits_tiles(f)) fail(ErrorKind::unsupported, "cpu: no kernel reads {} weights; use --device ref", f.name);
  chunk_bytes = header_bytes(kChunkCols) + kChunkCols / kUnitCols * unit_bytes;
  for (int s = 1; s < kMaxStreams; ++s) {
    stream_words[s] = stream_words[s - 1] + ceil_div(static_cast<int>(f.row_bytes(s - 1, kChunkCols)), 4);
  }
  scales = locate<kMaxGroups>(*this, f.scale, f.block / f.group, 1);
  mins = locate<kMaxGroups>(*this, f.min, f.block / f.group, 1);
  if (f.has_integer_codes()) {
    input = {.integer = true, .group = f.group};
    choose_bytes(*this, shape.signed_full_bytes);
    if (f.code.codebook == nullptr) {
      quads = locate<kChunkCols / 4>(*this, f.code, f.block, 4);
      return;
    }
    indices = indices_of(f);
    quads = locate<kChunkCols / 4>(*this, f.code, f.block / indices.width, 1);
    signs = locate<kChunkCols / 8>(*this, f.sign, f.block / f.sign_group, 1);
  }
}

}  // namespace bitmill::cpu
