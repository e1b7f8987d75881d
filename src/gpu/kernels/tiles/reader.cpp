#include "gpu/kernels/tiles/reader.h"

#include "base/error.h"

namespace bitmill::gpu {
namespace {

/// The words of a lane, which its two halves share.
class LaneWords {
 public:
  LaneWords(const TileLayout& layout, Bytes tile, U32 lane)
      : planes(layout.planes()), records(layout.records()), tile_(tile), lane_(lane) {}

  U32 word(const Plane& plane, int index) {
    const int width = plane.vector_words();
    const int offset = plane.offset + index / width * width * 4 * kWarpSize;
    Vals<uint32_t>& words = loaded_[offset];
    if (words.empty()) words = ((tile_ + offset).as<uint32_t>() + lane_ * width).load(width);
    return words[index % width];
  }

  U32 word(const Record& record, int index) {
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

  const std::vector<Plane> planes;
  const std::vector<Record> records;

 private:
  Bytes tile_;
  U32 lane_;
  std::map<int, Vals<uint32_t>> loaded_;  // by offset in the tile
};

class TileSource final : public BitSource {
 public:
  TileSource(const TileLayout& layout, std::shared_ptr<LaneWords> words, int half)
      : BitSource(layout.format()), layout_(layout), words_(std::move(words)), half_(half) {}

  BitsAt find(const Field& field, int column) override {
    if (&field != &format().code || field.codebook != nullptr) return in_record(field, column);
    const Plane& plane = words_->planes[0];
    if (field.encoding == Encoding::table || plane.run.width == 16) return in_plane(plane, column);

    // A lone narrow plane leaves the lower row's codes where they lie, which saves shifting them down.
    const bool in_place = words_->planes.size() == 1 && plane.run.width < 8;
    const int lowest = in_place ? plane.run.width * half_ : 0;
    U32 bytes = 0;
    for (const Plane& each : words_->planes) {
      bytes = bytes | moved(in_plane(each, column & ~3), each.first_bit + lowest, low_bits(each.run.width) * kEachByte);
    }
    return {bytes, plane.run.position(column % 4 * 2) + lowest, true};
  }

  std::optional<U32> code_pair(int column) override {
    if (!layout_.pairs_in_halves()) return std::nullopt;
    const BitsAt at = in_plane(words_->planes[0], column);
    return at.word >> (at.first & 8) & 0x000F000FU << at.first % 8;
  }

  F32 matrix_scale() override {
    return layout_.has_matrix_scales() ? bitcast<float>(in_record(kMatrixScale, 0).word) : 1.0F;
  }

  U32 sign_nibbles(int column, int bit) override {
    if (words_->planes.empty()) return BitSource::sign_nibbles(column, bit);
    return moved(in_plane(words_->planes[0], column), bit, kEachNibble);
  }

  BitsAt sign_bytes(int column) override { return in_plane(words_->planes[0], column); }

 private:
  /// The bits that `mask` covers from `from.first` on, moved to start at bit `to`.
  static U32 moved(const BitsAt& from, int to, uint32_t mask) {
    const int down = from.first - to;
    return (down >= 0 ? from.word >> down : from.word << -down) & mask << to;
  }

  BitsAt in_plane(const Plane& plane, int column) {
    const int bit = plane.run.position(2 * column + half_);
    return {words_->word(plane, bit / 32), bit % 32};
  }

  BitsAt in_record(const Field& field, int column) {
    const int first_column = column - column % layout_.cols_of(field);
    for (const Record& record : words_->records) {
      for (const Record::Entry& entry : record.entries) {
        if (entry.field != &field || entry.half != half_ || entry.column != first_column) continue;
        const int first = entry.bit % 32;
        const U32 low = words_->word(record, entry.bit / 32);
        if (first + field.bits() <= 32) return {low, first};
        return {low >> first | words_->word(record, entry.bit / 32 + 1) << (32 - first)};
      }
    }
    broken_invariant("a tile lacks one of its format's fields");
  }

  TileLayout layout_;
  std::shared_ptr<LaneWords> words_;
  int half_;
};

}  // namespace

TileReader::TileReader(const TileLayout& layout, Bytes tile, U32 lane, const DecodeContext& context) {
  const auto words = std::make_shared<LaneWords>(layout, tile, lane);
  for (int half = 0; half < 2; ++half) halves_.emplace_back(std::make_unique<TileSource>(layout, words, half), context);
}

Vals<uint32_t> TileReader::fragment(int step, ir::MmaKind kind, const RowScales& scales, U32 exponents) {
  Vals<uint32_t> registers;
  for (int i = 0; i < 4; ++i) {
    const int column = 4 * step + i / 2 * 2;
    Decoder& row = halves_[i % 2];
    registers.push_back(kind == ir::MmaKind::bf16
                            ? row.stored_pair(column)
                            : bitcast<uint32_t>(row.f16_pair(column, scales.scale(i % 2), exponents)));
  }
  return registers;
}

Vals<uint32_t> TileReader::inner_fragment(int step) {
  Vals<uint32_t> registers;
  for (int i = 0; i < 4; ++i) registers.push_back(bitcast<uint32_t>(halves_[i % 2].inner_pair(4 * step + i / 2 * 2)));
  return registers;
}

}  // namespace bitmill::gpu
