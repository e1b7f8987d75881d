// One token's product with the stored tiles of a codebook format. Entries go from their lookup straight into the dot
// product, in int8_stream.h's order. Lookups set the pace, not memory, so one tile at a time is enough.
#pragma once

#include "backends/cpu/kernels/codebook.h"
#include "backends/cpu/kernels/int8_product.h"

namespace bitmill::cpu::BITMILL_LEVEL {

/// A unit has one group's `Quads` quads or two, or else is a part of a wider group.
template <class Entries, int ByteBits, int Quads>
void stream_entries(const Product& p) {
  using Steps = Dot<ByteBits>;
  constexpr int kRun = std::min(Quads, Steps::kRun);
  const TileFormat& tile = *p.format;
  const int group_cols = tile.input.group;
  const bool has_odd_scales = tile.format->scale.encoding == Encoding::odd;
  const int stride = tile.stored_chunk_bytes(kChunkCols);
  const std::byte* chunk = p.weights;
  GroupNumbers numbers;
  for (int64_t t = 0; t < p.panels * kPanelTiles; ++t) {
    const auto* x = static_cast<const QuantizedChunk*>(p.x);
    F sum{};
    for (int64_t first = 0; first < p.cols; first += kChunkCols, x += p.x_stride) {
      const int cols = chunk_cols(p.cols, first);
      for (int line = 0; line < stride; line += kCacheLine) prefetch_soon(chunk, 2 * stride + line);
      has_odd_scales ? read_odd_scales(chunk, kChunkCols / (4 * Quads), numbers)
                     : read_product_header(tile, chunk, tile.groups(cols), numbers);
      const Entries entries(tile.indices, chunk + tile.header_bytes(cols), cols);
      I dot = start_of(*x, 0);
      for (int unit = 0, g = 0; unit < cols / kUnitCols; ++unit) {
        U quads[kUnitQuads];
        BITMILL_UNROLL for (int run = 0; run < kUnitQuads; run += kRun) {
          I partial = Steps::begin(dot);
          BITMILL_UNROLL for (int q = run; q < run + kRun; ++q) {
            if (q % 4 == 0) entries.nibbles(unit, q / 2, quads + q);
            partial = Steps::add(partial, lookup(tile.table.data(), quads[q]), x->codes + unit * kUnitCols, q);
          }
          dot = Steps::end(dot, partial);
          const int done = unit * kUnitCols + 4 * (run + kRun);
          if ((run + kRun) % Quads != 0 || (Quads == kUnitQuads && (done & (group_cols - 1)) != 0)) continue;
          sum = fma(scaled(dot, numbers.values[g]), splat(x->steps[g]), sum);
          dot = start_of(*x, ++g % kMaxGroups);
        }
      }
      chunk += cols == kChunkCols ? stride : tile.stored_chunk_bytes(cols);
    }
    store(p.sums + t * kLanes, sum);
  }
}

template <int Width, int ByteBits, int Quads>
void stream_codebook_tiles(const Product& p) {
  with_entries<Width>(p.format->indices,
                      [&]<class Entries>(std::type_identity<Entries>) { stream_entries<Entries, ByteBits, Quads>(p); });
}

inline void stream_codebook(const Product& p) {
  const TileFormat& tile = *p.format;
  const bool narrow = tile.byte_bits == 5;
  invariant(tile.byte_bits < 8, "a codebook's values span less than a byte");
  if (tile.indices.width == 4) return narrow ? stream_codebook_tiles<4, 5, 8>(p) : stream_codebook_tiles<4, 7, 8>(p);
  if (tile.input.group < kUnitCols) return stream_codebook_tiles<8, 7, 4>(p);
  narrow ? stream_codebook_tiles<8, 5, 8>(p) : stream_codebook_tiles<8, 7, 8>(p);
}

}  // namespace bitmill::cpu::BITMILL_LEVEL
