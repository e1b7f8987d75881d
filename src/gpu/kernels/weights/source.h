// Where a thread finds the bits of its weights. A source knows a layout and nothing of what the bits mean; `Decoder`
// knows what they mean and nothing of layouts.
#pragma once

#include <optional>

#include "gpu/lang/pointer.h"
#include "quant/format.h"

namespace bitmill::gpu {

constexpr uint32_t kEachByte = 0x01010101;
constexpr uint32_t kEachNibble = 0x11111111;
/// A product with it sends four adjacent bits to the lowest bits of four bytes.
constexpr uint32_t kToBytes = 0x00204081;

constexpr uint32_t low_bits(int count) { return count >= 32 ? ~0U : (1U << count) - 1; }

/// An element that lies in `word` from bit `first` on. A source hands over the whole word, because the language reuses
/// pure values: whatever is done to it is done once for all the elements in it.
struct BitsAt {
  U32 word;
  int first = 0;
  bool masked = false;  // each byte of the word holds one element, at the same place, and nothing else

  [[nodiscard]] U32 extract(int width) const { return word >> first & low_bits(width); }
  /// The byte in which the element lies, alone in its word.
  [[nodiscard]] BitsAt own_byte() const { return {word >> (first & ~7) & 0xFF, first % 8}; }
};

/// One thread's share of one row. Columns count from the start of that share.
class BitSource {
 public:
  explicit BitSource(const Format& format) : format_(&format) {}
  virtual ~BitSource() = default;
  BitSource(const BitSource&) = delete;
  BitSource& operator=(const BitSource&) = delete;

  [[nodiscard]] const Format& format() const { return *format_; }

  /// The element of one of the format's fields that applies to the weight in `column`. Signed codes have 128 added. An
  /// integer code that is not `masked`, and whose width does not divide 8, starts in the low half of its word.
  virtual BitsAt find(const Field& field, int column) = 0;

  /// `Matrix::scale`, if the layout holds it. Otherwise the kernel applies it to its sums.
  virtual F32 matrix_scale() { return 1.0F; }

  /// The masked codes of an even column and the next, as the low bytes of a word's halves, if they lie that way.
  virtual std::optional<U32> code_pair(int /*column*/) { return std::nullopt; }

  // The rest follow from `find`. A source overrides them where its layout has a shorter way.
  virtual BitsAt code_byte(int column) { return find(format().code, column).own_byte(); }
  /// The signs of the eight weights from `column` on, as bit `bit` of each nibble.
  virtual U32 sign_nibbles(int column, int bit);
  /// The signs of the four weights from `column` on, as bit `first` of each byte, among other bits.
  virtual BitsAt sign_bytes(int column);

 private:
  const Format* format_;
};

/// `Field::signs` on the GPU.
U32 eight_signs(const Field& sign, U32 bits);

}  // namespace bitmill::gpu
