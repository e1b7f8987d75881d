// One lane's share of a tile, in shared or global memory. Words are loaded when first needed, so a reader must stay
// within one scope. A "step" is four adjacent columns of the lane's span.
#pragma once

#include "gpu/kernels/tiles/layout.h"
#include "gpu/kernels/tiles/row_scales.h"
#include "gpu/kernels/weights/decoder.h"

namespace bitmill::gpu {

class TileReader {
 public:
  TileReader(const TileLayout& layout, Bytes tile, U32 lane, const DecodeContext& context);

  /// The span of the lane's row g or g + 8.
  Decoder& operator[](int half) { return halves_[half]; }

  /// The weights of a step as an mma A fragment: in f16 and times their rows' scales, or as stored if the kind and the
  /// format are both bf16. The fragment's k = 2t + i and k = 8 + 2t + i are columns i and 2 + i of the step in span t.
  /// `exponents` is kExponents, from an argument.
  Vals<uint32_t> fragment(int step, ir::MmaKind kind, const RowScales& scales, U32 exponents);
  static constexpr uint32_t kExponents = Decoder::kExponents;
  /// The same of `Decoder::inner_pair`.
  Vals<uint32_t> inner_fragment(int step);

 private:
  std::vector<Decoder> halves_;
};

}  // namespace bitmill::gpu
