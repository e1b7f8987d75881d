// The sequences of a step, and the pages that hold their keys and values.
#pragma once

#include <cstdint>

#include "bitmill/tensor.h"

namespace bitmill {

constexpr int64_t kPageTokens = 32;

/// Either way, each token's key and value in each head has a scale of its own, so the cache has the range of f32.
enum class KvType { f16, int8 };

struct KvLayout {
  int64_t heads = 0;
  int64_t head_dim = 0;  // a multiple of 16, at most 512
  KvType type = KvType::f16;
  /// If not 0, a token has only a key, whose first `latent` elements serve as its value too. That is a multiple of 32
  /// up to 512, and 0, 32 or 64 elements follow it. Such a cache has one head, in f16.
  int64_t latent = 0;

  [[nodiscard]] int64_t value_dim() const { return latent > 0 ? latent : head_dim; }
  /// The rows that a token has in each head.
  [[nodiscard]] int64_t sides() const { return latent > 0 ? 1 : 2; }
};

/// One layer's pages of `Device::kv_page_bytes` each. The order within a page is the back end's own. Slots that were
/// never written may hold anything, NaN too.
struct KvCache {
  void* data = nullptr;
  int64_t pages = 0;
  KvLayout layout;
};

/// A ragged batch of S sequences. Sequence s has rows [starts[s], starts[s + 1]), at least one, at consecutive
/// positions; the token at position p lies in page `page_table[s][p / kPageTokens]`, where earlier ones already are.
/// Entries for pages wholly before every row's window are never read. No op of the same program writes these tensors.
struct Batch {
  Tensor positions;         // i32 [1, M]
  Tensor starts;            // i32 [1, S + 1]
  Tensor page_table;        // i32 [S, any]
  int64_t single_rows = 0;  // this many leading sequences are known to have exactly one row
  Tensor state_slots;       // i32 [S, 2 or more]: where each sequence's state is, and where it goes; see `DeltaNet`
  Tensor rotary_positions;  // i32 [1, M], any values: what a `Rotation` turns each row by; if absent, `positions`
};

}  // namespace bitmill
