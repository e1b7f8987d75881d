// An `AttentionVariant` for kernels: which keys a query sees, what becomes of a score, and who shares the softmax.
// Every attention kernel asks here, and none knows the variants by name.
#pragma once

#include <compare>

#include "gpu/kernels/plan.h"
#include "gpu/lang/builder.h"
#include "ops/attention.h"

namespace bitmill::gpu {

/// Positions from `first` to `last`.
struct KeyRange {
  U32 first;
  U32 last;

  [[nodiscard]] Bool has(U32 key) const { return key - first <= last - first; }
  [[nodiscard]] U32 nearest(U32 key) const { return min(max(key, first), last); }
};

/// Leaves room for 32-bit sums of positions.
constexpr int64_t kMostPositions = int64_t{1} << 30;

/// Part of a problem: it holds what a kernel bakes in, and the numbers arrive as arguments. Scores are in base 2.
class Variant {
 public:
  Variant() = default;
  explicit Variant(const AttentionVariant& variant);
  static void add_arguments(const AttentionVariant& variant, Args& args);
  auto operator<=>(const Variant&) const = default;

  /// The mask, for a query in a sequence that ends at `last_position`. Neither bound falls as the position rises.
  [[nodiscard]] KeyRange keys(KernelBuilder& k, U32 position, U32 last_position) const;

  /// If so, each row has keys of its own. `keys` then numbers them from 0, and `position_of_key` says where each lies.
  [[nodiscard]] bool is_sparse() const { return block_size_ > 0; }
  /// Only after the wait for the previous kernel. A result beyond `position` is the caller's fault.
  [[nodiscard]] U32 position_of_key(KernelBuilder& k, U32 row, U32 position, U32 key) const;

  [[nodiscard]] bool changes_scores() const { return capped_ || biased_; }
  [[nodiscard]] F32 score(KernelBuilder& k, F32 scaled) const;
  /// If so, `with_bias` follows `score`. The decode kernel knows no bias, so such rows run as prompts.
  [[nodiscard]] bool is_biased() const { return biased_; }
  [[nodiscard]] static F32 with_bias(KernelBuilder& k, F32 score, U32 head, U32 position, U32 key);

  /// The share of a query head's softmax that goes to the keys, given the logarithm of the sum of all their weights.
  /// It multiplies the finished output, so it counts once however the context was split.
  [[nodiscard]] F32 share_of_keys(KernelBuilder& k, U32 head, F32 log_sum) const;

 private:
  bool windowed_ = false;
  bool capped_ = false;
  bool has_sinks_ = false;
  bool two_sided_ = false;
  bool biased_ = false;
  int block_size_ = 0;
};

}  // namespace bitmill::gpu
