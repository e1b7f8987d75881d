#include "gpu/kernels/common/row_tile.h"

namespace bitmill::gpu {
namespace {

// The place of a row's byte in a block of whole lines, and in the narrower one that may end a group.
U32 in_whole_lines(U32 row, U32 byte) { return row * RowTile::kLineBytes + (byte ^ row * RowTile::kUnitBytes); }
U32 in_remainder(U32 row, U32 byte) {
  return row * RowTile::kUnitBytes + (byte / RowTile::kUnitBytes * RowTile::kLineBytes + byte % RowTile::kUnitBytes);
}

}  // namespace

Bytes RowTile::at(U32 row, U32 byte) const {
  if (!swizzled_ || row_bytes_ <= kLineBytes) return at(row, 0, byte);
  const Bool whole = row_bytes_ % kLineBytes == 0 ? Bool(true) : byte < row_bytes_ / kLineBytes * kLineBytes;
  const U32 place = select(whole, in_whole_lines(row % kGroupRows, byte % kLineBytes),
                           in_remainder(row % kGroupRows, byte % kLineBytes));
  return start_ + (row / kGroupRows * group_bytes() + byte / kLineBytes * kBlockBytes + place);
}

Bytes RowTile::at(U32 row, int first, U32 more) const {
  if (!swizzled_) return start_ + (row * padded_pitch(row_bytes_) + more) + first;
  const U32 group = row / kGroupRows * group_bytes();
  const U32 place = first / kLineBytes < row_bytes_ / kLineBytes
                        ? (group + in_whole_lines(row % kGroupRows, more)) ^ first % kLineBytes
                        : group + in_remainder(row % kGroupRows, more + first % kLineBytes);
  return start_ + place + first / kLineBytes * kBlockBytes;
}

}  // namespace bitmill::gpu
