#include "gpu/kernels/tiles/row_scales.h"

#include <bit>

#include "gpu/kernels/tiles/reader.h"
#include "gpu/lang/fragment.h"

namespace bitmill::gpu {
namespace {

constexpr int kWarps = 8;
// Bounds on a span's weights between which f16 serves. Below the first, its subnormals would add to the rounding error.
// Magnitudes are compared as integers, so that a NaN counts as large.
constexpr auto kLeastOrdinary = std::bit_cast<uint32_t>(0x1p-12F);
constexpr auto kLeastOrdinaryColumn = std::bit_cast<uint32_t>(0x1p-13F);
constexpr auto kMostOrdinary = std::bit_cast<uint32_t>(0x1p15F);

/// No weight of the span is larger, and neither is any term that the decoder makes of one.
U32 bound_of(Decoder& span, const TileLayout& layout) {
  const Format& f = layout.format();
  U32 largest = 0;
  for (int column = 0; column < layout.span(); column += f.is_dense() ? 1 : layout.group_cols()) {
    const F32 bound = f.is_dense()
                          ? abs(span.weight(column))
                          : fma(abs(span.scale(column)), largest_code(f), f.min ? abs(span.min(column)) : 0.0F);
    largest = max(largest, bitcast<uint32_t>(bound));
  }
  return largest;
}

/// Floats have no scale in common, so a column can be small beside the rest of its span, with x large to make up for
/// it. One weight may be small by chance, but not the same column in eight rows.
Bool has_small_column(Decoder& span, const TileLayout& layout) {
  constexpr int kCols = 16;
  invariant(layout.span() == kCols, "two masks of a span's columns fill a word");
  U32 masks = 0;  // the columns that are not zero, and above them those that are not small
  for (int column = 0; column < kCols; ++column) {
    const U32 size = bitcast<uint32_t>(abs(span.weight(column)));
    masks = masks | select(size != 0, U32(1U << column), 0) |
            select(size >= kLeastOrdinaryColumn, U32(1U << (kCols + column)), 0);
  }
  for (int lanes = kLanesOfColumn.stride; lanes < kWarpSize; lanes *= 2) masks = masks | shuffle_xor(masks, lanes);
  return (masks & low_bits(kCols)) != masks >> kCols;
}

/// Takes a magnitude to between 2^14 and 2^15. The floor leaves room for the decoder's own factors of up to 256.
F32 scale_for(U32 largest) {
  const U32 exponent = max(largest >> 23, 24);  // biased by 127
  return bitcast<float>((2 * 127 + 14 - exponent) << 23);
}

// One block a row of tiles.
Kernel measure_rows(const TileLayout& layout, const Target& target) {
  KernelBuilder k("measure_rows", target, {kWarps * kWarpSize});
  k.release_next_kernel();
  k.await_previous_kernel();
  const U32 k_tiles = k.scalar<uint32_t>("k_tiles");
  const Bytes tiles = k.global<uint8_t>("tiles") + mul_wide(k.block_index(), k_tiles) * layout.bytes();
  const Vars<uint32_t> largest = k.variables<uint32_t>(2);
  k.loop(k.warp(), k_tiles, kWarps, [&](U32 k_tile) {
    TileReader reader(layout, tiles + mul_wide(k_tile, layout.bytes()), k.lane(), DecodeContext(k, layout.format()));
    Bool beyond = false;
    for (int half = 0; half < 2; ++half) {
      const U32 bound = bound_of(reader[half], layout);
      largest[half].set(max(*largest[half], bound));
      beyond = beyond | (bound > kMostOrdinary) | ((bound < kLeastOrdinary) & (bound != 0));
      if (layout.format().is_dense()) beyond = beyond | has_small_column(reader[half], layout);
    }
    k.when(beyond, [&] { k.global<uint32_t>("needed").store(1); });
  });

  const Ptr<uint32_t> partials = k.shared<uint32_t>(kTileRows * kWarps);  // [2 g + half][warp]
  for (int half = 0; half < 2; ++half) {
    const U32 of_row = warp_max(*largest[half], kLanesOfRow);
    k.when(k.lane() % 4 == 0, [&] { (partials + ((k.lane() / 2 + half) * kWarps + k.warp())).store(of_row); });
  }
  k.sync_block();
  k.when(k.thread_index() < kTileRows, [&] {
    U32 of_row = 0;
    for (const U32& partial : (partials + k.thread_index() * kWarps).load(kWarps)) of_row = max(of_row, partial);
    (k.global<float>("scales") + mul_wide(k.block_index(), kTileRows) + k.thread_index()).store(scale_for(of_row));
  });
  return k.finish();
}

}  // namespace

void lower_row_scales(const Segment& segment, std::byte* to, Plan& plan) {
  Args args;
  args.pointer("tiles", segment.matrix.streams[0]).integer("k_tiles", segment.tiles->k_tiles(segment.matrix.cols));
  args.pointer("scales", to).pointer("needed", to + row_scale_bytes(segment));
  plan.launch(measure_rows, *segment.tiles, {segment.experts * segment.row_tiles()}, std::move(args));
}

}  // namespace bitmill::gpu
