// The numbers of a block in its file layout, for a thread that knows some binary digits of their indices only at run
// time. Positions are linear in those digits, so they come down to one address and one shift for each run of bits.
#pragma once

#include <map>
#include <vector>

#include "gpu/lang/pointer.h"
#include "quant/format.h"

namespace bitmill::gpu {

/// The elements of a field that a thread reads: `fixed[i]` plus the digits `varying` of the run-time `index`.
struct Elements {
  std::vector<int> fixed;
  uint32_t varying = 0;
  U32 index;
};

/// One block in one stream. Each aligned piece of it is loaded once, whichever fields want it.
class BlockBytes {
 public:
  /// `alignment`, at most 16, divides the block's address and size.
  /// With `selects`, a word whose place in a piece varies between threads is picked from it, and not loaded again.
  BlockBytes(Bytes start, int alignment, bool selects = false)
      : start_(start), alignment_(alignment), selects_(selects) {}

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

  /// Where an element's bits start, counted from the start of word 0.
  [[nodiscard]] int position(int element) const { return run_.position(element) - origin_; }
  /// Word `index`, moved down by `bits`, or up if that is negative. Bits of other words do not come in.
  [[nodiscard]] U32 word(int index, int bits = 0) const;
  /// `width` bits from a position, all within one byte.
  [[nodiscard]] U32 bits(int position, int width) const;

 private:
  BitRun run_;
  int origin_ = 0;
  int part_bytes_ = 0;
  std::map<int, U32> parts_;  // bytes, half words or words, by their number from the origin
  U32 shift_;
};

/// The number `(raw - offset) * unit`. Callers can often fold the last two steps into arithmetic of their own: the
/// elements of a field have the same unit, and the same offset if that is below 256.
struct BiasedNumber {
  F32 raw;
  float offset = 0;
  float unit = 1;

  [[nodiscard]] F32 value() const { return (offset == 0 ? raw : raw - offset) * unit; }
};

/// One `Field` of some elements, in registers.
class LoadedField {
 public:
  LoadedField(const Field& field, BlockBytes& block, const Elements& elements);

  /// Works on whole words, and the language reuses pure values, so the elements of a word share most instructions.
  [[nodiscard]] BiasedNumber number(int element) const;
  [[nodiscard]] const LoadedRun& low() const { return low_; }
  [[nodiscard]] U32 unsigned_bytes(int element) const;

 private:
  [[nodiscard]] BiasedNumber unaligned_integer(int element) const;
  [[nodiscard]] BiasedNumber table_entry(int element) const;

  const Field* field_;
  LoadedRun low_;
  LoadedRun high_;
};

}  // namespace bitmill::gpu
