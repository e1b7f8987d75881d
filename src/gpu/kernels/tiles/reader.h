// Decodes one lane's share of a tile, in shared or global memory. Words are loaded when first needed, so a reader
// must stay within one scope. A "step" is four adjacent columns of the lane's span.
#pragma once

#include <map>

#include "gpu/kernels/tiles/layout.h"
#include "gpu/lang/pointer.h"

namespace bitmill::gpu {

class TileReader {
 public:
  TileReader(const TileLayout& layout, Bytes tile, U32 lane);

  /// For byte codes: a step's four, each multiplied by `byte_factor(half)`, which saves shifting them down.
  U32 bytes(int step, int half);
  [[nodiscard]] int byte_factor(int half) const;
  /// The value of one code, exactly.
  F32 code(int column, int half);

  /// One of the format's four scale fields; an absent one is 1.
  F32 number(const Field& field, int half, int group = 0);
  /// Such that weight = scale * code + min.
  F32 scale(int half, int group);
  F32 min(int half, int group);

  /// The weights of a step as an mma A fragment, in f16 unless the kind and the format are both bf16. The fragment's
  /// k = 2t + i and k = 8 + 2t + i are columns i and 2 + i of the step in span t.
  /// `exponents` holds kExponents in a way that ptxas cannot see through. Given the constant, it makes that a permute's
  /// one immediate, and spends an instruction on the selector of each.
  Vals<uint32_t> fragment(int step, ir::MmaKind kind, U32 exponents);
  static constexpr uint32_t kExponents = 0x64646464;  // the high byte of the f16 1,024

 private:
  U32 word(const Plane& plane, int index);
  U32 word(const Record& record, int index);
  U32 table_bytes(int step, int half);
  U32 float_pair(int column, int half);
  F16x2 weight_pair(int column, int half, U32 exponents);

  TileLayout layout_;
  std::vector<Plane> planes_;
  std::vector<Record> records_;
  Bytes tile_;
  U32 lane_;
  std::map<int, Vals<uint32_t>> loaded_;  // by offset in the tile
};

}  // namespace bitmill::gpu
