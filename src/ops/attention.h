// Attention, and the rotation of its heads.
#pragma once

#include <algorithm>
#include <cstdint>

#include "bitmill/tensor.h"
#include "ops/batch.h"
#include "ops/rows.h"

namespace bitmill {

/// Turns pair i of a head by the angle `float(position) * frequencies[i]`, that product rounded to f32, and multiplies
/// it by `magnitude`. With P pairs, a pair is (i, i + P), or (2i, 2i + 1) if `adjacent`. Elements from 2P on are kept.
struct Rotation {
  Tensor frequencies;  // f32 [1, P]
  bool adjacent = false;
  float magnitude = 1;

  explicit operator bool() const { return static_cast<bool>(frequencies); }
};

/// y may be x.
struct Rope {
  Tensor x;  // float [M, heads * head_dim]
  Tensor y;
  Tensor positions;  // i32 [1, M]
  int64_t head_dim = 0;
  Rotation rotation;
};

/// Sparse attention. Keys fall into blocks of `size`, a power of two up to `kPageTokens`. A row sees the keys after the
/// last block that ends at or before it, and those blocks if they are no more than the columns of `chosen`; otherwise
/// as many of them as that, which its row of `chosen` names. Any other number there faults the device.
struct KeyBlocks {
  Tensor chosen;  // i32 [M, any]
  int64_t size = 0;

  explicit operator bool() const { return static_cast<bool>(chosen); }
  [[nodiscard]] int64_t whole(int64_t position) const { return (position + 1) / size; }
  /// Block `index` of the `min(whole(position), chosen.cols)` that a row sees.
  [[nodiscard]] int64_t block(int64_t row, int64_t position, int64_t index) const {
    return whole(position) <= chosen.cols ? index
                                          : static_cast<const int32_t*>(chosen.data)[row * chosen.stride + index];
  }
};

/// How an attention differs from the plain causal one.
struct AttentionVariant {
  bool causal = true;      // if not, a row sees every position up to its sequence's last
  int64_t window = 0;      // if not 0, a row sees only keys with query - key < window
  float soft_cap = 0;      // if not 0, a scaled score s becomes soft_cap * tanh(s / soft_cap)
  Tensor sinks;            // f32 [1, heads]: one more score in each head's softmax, taken as it is, whose value is zero
  bool two_sided = false;  // with a window and not causal: a row also sees only keys with key - query < window
  /// f32 [heads, 2R + 1]: column R + clamp(key - query, -R, R) is added to a score, after the cap.
  Tensor relative_bias;
  KeyBlocks blocks;  // causal, with no window or bias, and heads of at most 256

  /// The row at `position` of a sequence of `length` sees the keys [first_key, end_key).
  [[nodiscard]] int64_t first_key(int64_t position) const {
    return window > 0 ? std::max<int64_t>(0, position - window + 1) : 0;
  }
  [[nodiscard]] int64_t end_key(int64_t position, int64_t length) const {
    return causal ? position + 1 : two_sided ? position + std::min(window, length - position) : length;
  }
  [[nodiscard]] float bias(int64_t head, int64_t key_less_query) const {
    const int64_t reach = relative_bias.cols / 2;
    const int64_t column = reach + std::clamp(key_less_query, -reach, reach);
    return static_cast<const float*>(relative_bias.data)[head * relative_bias.stride + column];
  }
};

/// Normalises and rotates each head of q and k, stores k and v in the cache, then attends over it. Query head h uses KV
/// head h / (heads / kv heads). Without q and y it only stores; without k and v it only attends. Inputs are unchanged.
///
/// With a latent cache there is no v and no `q_norm`. `k_norm` covers the latent alone, and the rotation turns all that
/// follows it. A head of q or y is as wide as the latent, and the rest of each query is a row of `q_rotary`.
struct Attention {
  Tensor q;  // float [M, heads * head_dim]
  Tensor k;  // float [M, kv heads * head_dim]
  Tensor v;
  Tensor y;  // float [M, heads * head_dim]
  KvCache cache;
  Batch batch;
  float scale = 1;
  RmsScale q_norm;
  RmsScale k_norm;
  Rotation rotation;
  AttentionVariant variant;
  bool batch_invariant = false;
  Tensor q_rotary;     // float [M * heads, head_dim - latent]
  Tensor rotary_axes;  // i32 [1, P]: the row of `batch.rotary_positions` that turns each pair; if absent, the first
};

}  // namespace bitmill
