// From the file layout to tiles. It only moves bits, apart from adding 128 to signed codes and writing out implied
// signs. Padding has scales of zero.
#include <bit>

#include "gpu/kernels/tiles/weights.h"
#include "gpu/kernels/weights/file_row.h"

namespace bitmill::gpu {
namespace {

constexpr int kWarps = 4;

/// The element at `bit` of a lane's words. The plane's strides are distinct powers of two, so this inverts them.
U32 element_at(const Plane& plane, U32 bit) {
  U32 index = 0;
  for (int digit = 0; digit < 7; ++digit) {
    index = index | (bit >> std::countr_zero(static_cast<unsigned>(plane.run.strides[digit])) & 1) << digit;
  }
  return index;
}

class TileWriter {
 public:
  TileWriter(KernelBuilder& k, const TileLayout& layout, U32 tile)
      : k_(k), layout_(layout), to_(k.global<uint8_t>("to") + mul_wide(tile, layout.bytes())) {
    const U32 k_tiles = k.scalar<uint32_t>("k_tiles");
    first_column_ = tile % k_tiles * layout.cols() + k.lane() % 4 * layout.span();
    const U32 upper = tile / k_tiles * k.scalar<uint32_t>("rows_a_tile") + k.lane() / 4;
    for (const char* name : {"upper", "lower"}) {
      const U32 row = rows_.empty() ? upper : upper + k.scalar<uint32_t>("rows_a_tile") - 8;
      const U32 count = k.scalar<uint32_t>("rows");
      rows_.emplace_back(k, name, layout.format(), min(row, count - 1), ir::Cache::normal);
      row_exists_.push_back(row < count);
    }
  }

  void write(const Plane& plane) {
    const int width = plane.run.width;
    const bool word_has_both_halves = plane.run.strides[0] < 32;
    k_.loop(plane.words, [&](U32 word) {
      const U32 first = element_at(plane, word * 32);
      U32 packed = 0;
      for (int bit = 0; bit < 32; bit += width) {
        const U32 element = element_at(plane, bit);
        const U32 column = first / 2 + element / 2;
        const U32 bits = word_has_both_halves ? plane_bits(static_cast<int>(element.raw().bits % 2), column)
                                              : select(first % 2 == 0, plane_bits(0, column), plane_bits(1, column));
        packed = packed | (bits >> plane.first_bit & ((1U << width) - 1)) << bit;
      }
      const int vector = plane.vector_words();
      ((to_ + plane.offset).as<uint32_t>() + ((word / vector * kWarpSize + k_.lane()) * vector + word % vector))
          .store(packed);
    });
  }

  void write(const Record& record) {
    Vals<uint32_t> words(record.entries.size() + 1);
    for (const Record::Entry& entry : record.entries) {
      const U32 bits = read(*entry.field, entry.half, entry.column);
      const int first = entry.bit % 32;
      words[entry.bit / 32] = words[entry.bit / 32] | bits << first;
      if (first + entry.field->bits() > 32) words[entry.bit / 32 + 1] = bits >> (32 - first);
    }
    k_.when(k_.lane() % record.share == 0, [&] {
      for (const Record::Piece& piece : record.pieces) {
        const Bytes at = to_ + piece.offset + k_.lane() / record.share * piece.bytes;
        const U32 narrow = words[piece.first_byte / 4] >> piece.first_byte % 4 * 8;
        if (piece.bytes >= 4) at.as<uint32_t>().store(slice(words, piece.first_byte / 4, piece.bytes / 4));
        if (piece.bytes == 2) at.as<uint16_t>().store(narrow);
        if (piece.bytes == 1) at.store(narrow);
      }
    });
  }

 private:
  /// What the planes hold of one weight: its code, or with a codebook its sign.
  U32 plane_bits(int half, U32 column) {
    const Format& f = layout_.format();
    if (f.code.codebook == nullptr) return read(f.code, half, column);
    return eight_signs(f.sign, read(f.sign, half, column)) >> column % 8;
  }

  U32 read(const Field& field, int half, U32 column_in_span) {
    if (&field == &kMatrixScale) return bitcast<uint32_t>(k_.scalar<float>(half == 0 ? "upper_scale" : "lower_scale"));
    const U32 column = first_column_ + column_in_span;
    const U32 cols = k_.scalar<uint32_t>("cols");
    return select(row_exists_[half] & (column < cols), rows_[half].bits(field, min(column, cols - 1)), U32(0));
  }

  KernelBuilder& k_;
  TileLayout layout_;
  Bytes to_;
  U32 first_column_;
  std::vector<FileRow> rows_;
  Vals<bool> row_exists_;
};

// One warp a tile.
Kernel repack(const TileLayout& layout, const Target& target) {
  KernelBuilder k("repack", target, {kWarps * kWarpSize});
  k.release_next_kernel();
  k.await_previous_kernel();
  const U32 tile = k.block_index() * kWarps + k.warp();
  k.when(tile < k.scalar<uint32_t>("tiles"), [&] {
    TileWriter writer(k, layout, tile);
    for (const Plane& plane : layout.planes()) writer.write(plane);
    for (const Record& record : layout.records()) writer.write(record);
  });
  return k.finish();
}

}  // namespace

void lower_repack(const Matrix& rows, const Matrix* up, const TileLayout& layout, std::byte* to, Plan& plan) {
  const int rows_a_tile = up != nullptr ? kTileRows / 2 : kTileRows;
  const int k_tiles = layout.k_tiles(rows.cols);
  const int64_t tiles = ceil_div(rows.rows, rows_a_tile) * k_tiles;
  Args args;
  FileRow::pass(args, "upper", rows);
  FileRow::pass(args, "lower", up != nullptr ? *up : rows);
  args.pointer("to", to).integer("rows", rows.rows).integer("cols", rows.cols).integer("rows_a_tile", rows_a_tile);
  args.integer("k_tiles", k_tiles).integer("tiles", tiles);
  plan.launch(repack, layout, {ceil_div(tiles, kWarps)}, std::move(args));
}

}  // namespace bitmill::gpu
