#include "backends/cpu/tile_format.h"

#include <bit>

#include "base/error.h"
#include "base/sizes.h"

namespace bitmill::cpu {
namespace {

bool has_integer_codes(const Format& f) {
  const Encoding code = f.code.encoding;
  return f.scale && (code == Encoding::integer || code == Encoding::twos_complement || code == Encoding::table);
}

/// The limits of the kernels, which every format so far is within.
bool fits_tiles(const Format& f) {
  const int bits = f.scale.bits();
  const bool like_scale = !f.min || (f.min.encoding == f.scale.encoding && f.min.bits() == bits);
  const bool packable = bits >= 8 || ((bits == 4 || bits == 6) && f.block == kChunkCols && f.group <= kUnitCols);
  return f.is_dense() || (kChunkCols % f.block == 0 && f.group * kMaxGroups >= kChunkCols && like_scale && packable &&
                          (!f.outer_scale || (f.block == kChunkCols && f.outer_scale.encoding == Encoding::f16)));
}

/// Dot products take unsigned weights, so codes are shifted up to start at 0, except where full bytes must be signed.
void choose_bytes(TileFormat& tile, bool signed_full_bytes) {
  const Field& code = tile.format->code;
  if (tile.has_table) {
    const auto [lowest, highest] = std::ranges::minmax(code.table);
    tile.byte_bits = highest - lowest < 32 ? 5 : 8;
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
      code_bits(described.code.bits()),
      byte_bits(code_bits),
      has_table(described.code.encoding == Encoding::table),
      outer_bytes(lanes * (described.outer_scale.bits() + described.outer_min.bits()) / 8),
      unit_bytes(lanes * kUnitCols * code_bits / 8),
      group_shift_(std::countr_zero(static_cast<unsigned>(described.group))),
      group_bits_(described.scale.bits() + described.min.bits()),
      packed_scales_(described.scale.bits() < 8) {
  const Format& f = described;
  if (!fits_tiles(f)) fail(ErrorKind::unsupported, "cpu: no kernel reads {} weights; use --device ref", f.name);
  chunk_bytes = header_bytes(kChunkCols) + kChunkCols / kUnitCols * unit_bytes;
  for (int s = 1; s < kMaxStreams; ++s) {
    stream_words[s] = stream_words[s - 1] + ceil_div(static_cast<int>(f.row_bytes(s - 1, kChunkCols)), 4);
  }
  scales = locate<kMaxGroups>(*this, f.scale, f.block / f.group, 1);
  mins = locate<kMaxGroups>(*this, f.min, f.block / f.group, 1);
  if (has_integer_codes(f)) {
    input = {.integer = true, .group = f.group};
    choose_bytes(*this, shape.signed_full_bytes);
    quads = locate<kChunkCols / 4>(*this, f.code, f.block, 4);
  }
}

}  // namespace bitmill::cpu
