// One warp's pass over its chunks of a piece of context.
//
// The warp has a buffer of its own, which it refills half at a time: the keys once it has the scores, the values once
// it has summed them. Its query heads are rows 0 to 7 of S = Q K^T, which become the columns of O^T = V^T P^T.
#pragma once

#include "gpu/kernels/attention/decode_block.h"
#include "gpu/kernels/attention/softmax.h"

namespace bitmill::gpu {

class DecodeChunks {
 public:
  /// Starts the copy of the first chunk, and reads nothing that the previous kernel writes. `parity` is that of the
  /// number of chunks that the warp has had.
  DecodeChunks(const DecodeBlock& block, const ContextPiece& piece, const Var<uint32_t>& parity);

  /// Needs the block's queries and newest rows. Leaves the sums in the warp's buffer, and returns their softmax, in
  /// which a lane has the head of its fragment line.
  [[nodiscard]] OnlineSoftmax attend() const;

 private:
  /// What each token of a chunk brings besides its rows (softmax.h).
  enum TokenNumber {
    key_factor,    // multiplies its score
    sum_factor,    // takes its value's exponent out of the sum of the weights
    score_addend,  // that exponent, or minus infinity if it is masked
    value_scale,   // of an int8 value
  };

  [[nodiscard]] U32 page_of(U32 chunk) const;
  void fetch_side(KvPage::Side side, U32 chunk, U32 page) const;
  void share_token_numbers(U32 chunk) const;
  [[nodiscard]] Vals<float> token_numbers(TokenNumber which) const;
  [[nodiscard]] Bytes landed_at(KvPage::Side side, U32 chunk, U32 token, int first, U32 more) const;
  [[nodiscard]] Vals<uint32_t> load_bytes(KvPage::Side side, U32 chunk, int first) const;
  [[nodiscard]] U32 query_row(U32 head) const;
  [[nodiscard]] FragmentC<> scores(U32 chunk) const;
  void add_values(U32 chunk, const FragmentB& weights, F32 factor, const std::vector<VarFragmentC>& sums) const;
  void leave_sums(const std::vector<VarFragmentC>& sums) const;

  const DecodeBlock& block_;
  KernelBuilder& k_;
  const KvPage& page_;
  ContextPiece piece_;
  Var<uint32_t> parity_;
  U32 first_chunk_;
  Bytes buffer_;
  // Of the chunk on its way. Lanes 0 to 15 have a key's each, and the rest a value's.
  Var<uint32_t> exponent_;
  Var<float> scale_;
};

}  // namespace bitmill::gpu
