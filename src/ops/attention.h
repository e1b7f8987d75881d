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

/// How an attention differs from the plain causal one.
struct AttentionVariant {
  bool causal = true;      // if not, a row sees every position up to its sequence's last
  int64_t window = 0;      // if not 0, a row sees only keys with query - key < window
  float soft_cap = 0;      // if not 0, a scaled score s becomes soft_cap * tanh(s / soft_cap)
  Tensor sinks;            // f32 [1, heads]: one more score in each head's softmax, taken as it is, whose value is zero
  bool two_sided = false;  // with a window and not causal: a row also sees only keys with key - query < window
  /// f32 [heads, 2R + 1]: column R + clamp(key - query, -R, R) is added to a score, after the cap.
  Tensor relative_bias;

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
  Tensor rotary_axes;  // i32 [1, P]: the row of `batch.rotary_positions` that turns each pair; if absent, the first
};

}  // namespace bitmill
