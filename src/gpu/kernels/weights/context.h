// What the decoders of one block have in common: the kind of GPU, and the tables in which they look codes up.
#pragma once

#include <array>

#include "gpu/kernels/weights/source.h"
#include "gpu/lang/builder.h"

namespace bitmill::gpu {

/// The argument that points at `all_codebook_entries()` on the device. The launcher supplies it.
constexpr const char* kCodebooksArgument = "codebooks";

/// Integer codes are handled as unsigned bytes. A byte, less this, is the code's value in `Field::unit`s.
int byte_bias(const Field& code);
/// `Field::table` as such bytes, four to a word.
std::array<uint32_t, 4> byte_table(const Field& code);

class DecodeContext {
 public:
  /// Needs no shared memory: a codebook is read where it lies, through the cache.
  DecodeContext(KernelBuilder& k, const Format& format);

  /// For NVIDIA's hot loops. The whole block copies the format's codebook, if it has one, to `shared`, and must then
  /// pass a barrier. A warp's 32 random reads of one copy take 3.5 passes over the banks; 16 copies make it 2, and 32
  /// one.
  static DecodeContext with_staged_codebook(KernelBuilder& k, const Format& format, Bytes shared, int copies = 1);
  /// The same, in shared memory that it allocates.
  static DecodeContext with_staged_codebook(KernelBuilder& k, const Format& format);
  static int staged_bytes(const Format& format, int copies = 1);

  /// For Apple's, which lack a byte permutation. If codes index a table, the whole block writes the values of each
  /// byte's two nibbles to shared memory, and passes a barrier.
  static DecodeContext with_pair_table(KernelBuilder& k, const Format& format);

  /// A permute takes one half of its table from a register. If ptxas knows that half, it fills a fresh register for
  /// each lookup, which is a fifth of a one-row kernel's instructions. This context, made by a whole warp, hides it.
  [[nodiscard]] DecodeContext holding_tables(KernelBuilder& k) const;
  [[nodiscard]] U32 held(uint32_t bits) const { return hidden_zero_ + bits; }

  [[nodiscard]] bool is_apple() const { return is_apple_; }

  /// The codebook's entry: its digits as nibbles or, if `entries_are_bytes`, already as `byte_table` gives them.
  [[nodiscard]] U32 entry(const BitsAt& index) const;
  [[nodiscard]] bool entries_are_bytes() const { return entries_are_bytes_; }

  [[nodiscard]] bool has_pair_table() const { return pairs_.address().recorder != nullptr; }
  [[nodiscard]] Vals<float> pair(U32 byte) const;

 private:
  bool is_apple_;
  bool has_table_;
  int index_bits_;
  Ptr<uint32_t> entries_;
  int entry_shift_ = 2;  // from an index to its entry's offset
  U32 own_copy_;         // the offset of the lane's copy within an entry
  bool entries_are_bytes_ = false;
  Ptr<float> pairs_;
  U32 hidden_zero_ = 0;
};

}  // namespace bitmill::gpu
