// (token, slot) pairs sorted by expert, into token blocks of one expert each.
//
// Routers favour a few experts, so large blocks suit those and would stand nearly empty for the rest. An expert's last
// block is therefore halved, up to twice, while it still holds its pairs. The widest blocks come first, so that dealing
// them out in turn gives every SM about the same work, and each starts at a multiple of its width.
#pragma once

#include <compare>
#include <utility>

#include "gpu/kernels/plan.h"
#include "gpu/lang/builder.h"

namespace bitmill::gpu {

/// That a block of this many tokens can have. It is a power of two.
constexpr int most_halvings(int block_tokens) { return block_tokens >= 32 ? 2 : 0; }
/// A block with so many halvings has more pairs than this.
constexpr int pairs_below(int block_tokens, int halvings) {
  return halvings < most_halvings(block_tokens) ? block_tokens >> (halvings + 1) : 0;
}

/// Part of a problem.
struct SortProblem {
  int experts = 0;
  int slots = 0;
  int block_tokens = 0;

  auto operator<=>(const SortProblem&) const = default;
};

/// In scratch, as 32-bit words.
struct ExpertGroups {
  SortProblem sort;
  Tensor ids;
  int64_t most_blocks = 0;
  int64_t most_places = 0;
  std::byte* blocks =
      nullptr;  // [most_blocks + 1][kBlockWords]: its expert, pairs and first place; no pairs past the last
  std::byte* pairs = nullptr;   // [place]: the pair there
  std::byte* places = nullptr;  // [pair]: its place, with its block's halvings from kHalvingsBit on; or kNoPlace
  bool reused = false;          // from the op before

  ExpertGroups(const Tensor& its_ids, int64_t experts, int block_tokens, Plan& plan);
  void pass(Args& args) const;
  /// Keeps them for the next op if it goes by the same ids, as down does after gate and up.
  void offer_to_next_op(Plan& plan) const;
};

constexpr int kBlockWords = 4;
constexpr int kHalvingsBit = 30;
constexpr uint32_t kNoPlace = UINT32_MAX;  // of a pair whose id is out of range

/// A launch of one block, for many pairs.
void lower_sort(const ExpertGroups& groups, Plan& plan);

/// For few pairs, and without a launch: each block of a kernel counts all the ids, and so places its own pairs.
class PairPlacer {
 public:
  static constexpr int64_t kMostPairs = 0xFFFF;

  /// Before the wait for the previous kernel.
  PairPlacer(KernelBuilder& k, const SortProblem& p);
  /// Fills in the groups for `count` pairs from `first` on, and leaves their places in `own` for after a barrier.
  void place(U32 first, int count, Ptr<uint32_t> own) const;

 private:
  /// What lies before an expert's blocks of some width: the number of blocks, and of their places.
  [[nodiscard]] std::pair<U32, U32> before(U32 expert, U32 halvings) const;

  KernelBuilder* k_;
  SortProblem p_;
  Ptr<uint32_t> counts_;  // [expert]: its pairs in the low half, and those before this block's in the high
};

}  // namespace bitmill::gpu
