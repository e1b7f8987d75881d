// The bits of a block in its file layout, for a thread that knows some binary digits of their indices only at run
// time. Positions are linear in those digits, so they come down to one address and one shift for each run of bits.
#pragma once

#include <map>
#include <vector>

#include "gpu/kernels/weights/source.h"

namespace bitmill::gpu {

/// The elements of a field that a thread reads: `fixed[i]` plus the digits `varying` of `column >> shift`.
struct Elements {
  std::vector<int> fixed;
  uint32_t varying = 0;
  U32 column;
  int shift = 0;
};

/// One block in one stream. Each aligned piece of it is loaded once, whichever fields want it.
class BlockBytes {
 public:
  /// `alignment`, at most 16, divides the block's address and size.
  /// With `selects`, a word whose place in a piece varies between threads is picked from it, and not loaded again.
  BlockBytes(Bytes start, int alignment, bool selects = false)
      : start_(start), alignment_(alignment), selects_(selects) {}

  [[nodiscard]] Bytes start() const { return start_; }
  [[nodiscard]] int alignment() const { return alignment_; }
  [[nodiscard]] bool selects() const { return selects_; }
  const Vals<uint32_t>& piece(U32 base, int offset, int size);

 private:
  Bytes start_;
  int alignment_;
  bool selects_;
  std::map<std::tuple<ir::Value, int, int>, Vals<uint32_t>> pieces_;
};

/// One `BitRun` of some elements, in registers. Making it loads, and using it only computes.
class LoadedRun {
 public:
  LoadedRun() = default;
  LoadedRun(BlockBytes& block, const BitRun& run, const Elements& elements);

  /// An element whose width does not divide the word starts in its low half.
  [[nodiscard]] BitsAt find(int element) const;
  /// Where an element's bits start, counted from the start of word 0.
  [[nodiscard]] int position(int element) const { return run_.position(element) - origin_; }
  /// Word `index`, moved down by `bits`, or up if that is negative. Bits of other words do not come in.
  [[nodiscard]] U32 word(int index, int bits = 0) const;
  /// The byte at a position, without putting its word together.
  [[nodiscard]] U32 byte(int position) const;

 private:
  BitRun run_;
  int origin_ = 0;
  int part_bytes_ = 0;
  std::map<int, U32> parts_;  // bytes, half words or words, by their number from the origin
  U32 shift_;
  std::map<int, U32> loose_;  // by element, where no one address and shift serve them all
};

}  // namespace bitmill::gpu
