// The one decoder of weights on a GPU: from a source's bits to numbers, in the form that a kernel multiplies.
//
//   bytes      four integer codes in a word, for the int8 tensor cores
//   f16 pairs  for the f16 tensor cores
//   f32        a weight at a time, or a dot product with each group's scale applied once
//
// A new encoding is added here, in `number` if it is a float or a scale and in `bytes` if it is an integer code. The
// other forms follow from those two. Lookups are made when first needed, so a decoder must stay within one scope.
#pragma once

#include <map>
#include <memory>
#include <span>

#include "gpu/kernels/weights/context.h"

namespace bitmill::gpu {

/// The number `(raw - offset) * unit`. A dot product can leave the last two steps to the end of a group.
struct BiasedNumber {
  F32 raw;
  float offset = 0;
  float unit = 1;

  [[nodiscard]] F32 value() const { return (offset == 0 ? raw : raw - offset) * unit; }
};

constexpr float kSubnormalUnit = 0x1p-24F;  // of an f16
/// With one more bit of exponent, an E4M3 number is an f16 that is this many times too small.
constexpr float kE4m3Unit = 256;

class Decoder {
 public:
  Decoder(std::unique_ptr<BitSource> source, const DecodeContext& context);

  /// One of the format's scales or mins, as it applies to the weight in `column`. An absent one is 1. It has no
  /// offset, and its unit is the same in every column.
  BiasedNumber factor(const Field& field, int column);
  /// What multiplies every group's scale, and every group's min unless those are zero points.
  F32 outer_scale();
  F32 outer_min();
  /// Such that weight = scale * code + min.
  F32 scale(int column);
  F32 min(int column);

  /// An integer code as a masked byte (see `byte_bias`), with its neighbours in the word's other bytes. Codes that lie
  /// higher in their bytes are left there, and so are `1 << first % 8` times too large.
  BitsAt bytes(int column);
  /// The same four codes for the int8 tensor cores, as words whose bytes add up to them plus `terms_bias`. Summing two
  /// terms costs those cores less than joining them costs the others.
  Vals<uint32_t> byte_terms(int column);
  BiasedNumber code(int column);
  F32 weight(int column);
  /// `total` plus the products of the weights in `columns` with `x`.
  F32 add_dot(F32 total, std::span<const int> columns, const Vals<float>& x);

  /// The weights in an even column and the next, times `multiplier`, from a source that keeps them side by side.
  /// F16 weights take no multiplier. `exponents` holds kExponents in a way that ptxas cannot see through: given the
  /// constant, it makes that a permute's one immediate, and spends an instruction on the selector of each.
  F16x2 f16_pair(int column, F32 multiplier, U32 exponents);
  static constexpr uint32_t kExponents = 0x64646464;  // the high byte of the f16 1,024
  /// The same two codes times their group's scale alone, in steps of `inner_unit`. See `has_inner_pairs`.
  F16x2 inner_pair(int column);
  /// Two E4M3 codes without their scale, in steps of kE4m3Unit.
  F16x2 e4m3_pair(int column);
  /// Of a format that has inner pairs: the mins of the group at `column` and of the next, as f16s in steps of
  /// kSubnormalUnit.
  U32 min_pair(int column);
  /// Two weights of a format of 16-bit floats, as they are stored.
  U32 stored_pair(int column) { return source_->find(format_->code, column).word; }

 private:
  [[nodiscard]] BiasedNumber number(const Field& field, const BitsAt& at) const;
  U32 entry(int column);
  BitsAt table_bytes(int column);
  BitsAt codebook_bytes(int column);
  F32 look_up_pair(int column);
  F32 shift(int column, const BiasedNumber& code);

  const Format* format_;
  std::unique_ptr<BitSource> source_;
  DecodeContext context_;
  std::map<int, U32> entries_;              // of the codebook, by their first column
  std::map<ir::Value, Vals<float>> pairs_;  // of the pair table, by their byte
};

/// See `Decoder::byte_terms`.
int terms_bias(const Field& code);

/// Whether there is an outer scale, which spans a tile, and the groups' scales are integers so small that a code's bias
/// times one is exact in f16.
bool has_inner_pairs(const Format& format);
float inner_unit(const Format& format);

/// The largest magnitude that a code of a format with scales can have.
float largest_code(const Format& format);

}  // namespace bitmill::gpu
