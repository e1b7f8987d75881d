#include "gpu/kernels/weights/source.h"

namespace bitmill::gpu {

U32 eight_signs(const Field& sign, U32 bits) {
  if (sign.bits() == 1) return bits * 0xFF;
  return sign.bits() == 7 ? bits | (count_bits(bits) & 1) << 7 : bits;
}

U32 BitSource::sign_nibbles(int column, int bit) {
  const Field& sign = format().sign;
  if (!sign) return 0;
  const U32 stored = find(sign, column).extract(sign.bits());
  if (sign.bits() == 1) return stored * (kEachNibble << bit);
  // Each product sets a copy of the bits beside them, of which the mask keeps the upper half: 8 to 4 + 4, and so on.
  const U32 fours = eight_signs(sign, stored) * 0x1001 & 0x000F000F;
  const U32 twos = fours * 0x41 & 0x03030303;
  return twos * (9U << bit) & kEachNibble << bit;
}

BitsAt BitSource::sign_bytes(int column) {
  const Field& sign = format().sign;
  const U32 four = eight_signs(sign, find(sign, column).extract(sign.bits())) >> column % 8 & 0xF;
  return {four * kToBytes};
}

}  // namespace bitmill::gpu
