// The order within a page of the KV cache. For each head: the keys [token][head_dim], the values likewise, and with
// an int8 cache the keys' f32 scales [token] and the values'. A byte c stands for (c - 128) / 128 * scale.
#pragma once

#include <compare>

#include "gpu/lang/pointer.h"
#include "ops/ops.h"

namespace bitmill::gpu {

struct KvPage {
  int heads = 0;
  int head_dim = 0;
  KvType type = KvType::f16;

  KvPage() = default;
  explicit KvPage(const KvLayout& layout)
      : heads(static_cast<int>(layout.heads)), head_dim(static_cast<int>(layout.head_dim)), type(layout.type) {}
  auto operator<=>(const KvPage&) const = default;

  static constexpr int kTokens = kPageTokens;
  enum Side { keys, values };

  [[nodiscard]] bool quantized() const { return type == KvType::int8; }
  [[nodiscard]] int element_bytes() const { return quantized() ? 1 : 2; }
  [[nodiscard]] int row_bytes() const { return head_dim * element_bytes(); }
  [[nodiscard]] int head_bytes() const { return 2 * kTokens * (row_bytes() + (quantized() ? 4 : 0)); }
  [[nodiscard]] int bytes() const { return heads * head_bytes(); }

  [[nodiscard]] Bytes row(Bytes head_start, Side side, U32 slot) const {
    return head_start + slot * row_bytes() + side * kTokens * row_bytes();
  }
  [[nodiscard]] Ptr<float> scale(Bytes head_start, Side side, U32 slot) const {
    return (head_start + 2 * kTokens * row_bytes()).as<float>() + slot + side * kTokens;
  }
};

/// Bytes `low` and `high` of `codes` as f16, before their scale. With 0x64 above it, a byte c is the f16 1024 + c.
inline F16x2 decode_kv_bytes(U32 codes, int low, int high) {
  constexpr HalfPair kOneIn128{0x20002000};
  constexpr HalfPair kMinusNine{0xC880C880};
  return fma(bitcast<HalfPair>(permute(codes, 0x64, 0x4040 | low | high << 8)), kOneIn128, kMinusNine);
}

}  // namespace bitmill::gpu
