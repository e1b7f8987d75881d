// The order within a page of the KV cache. For each head: the keys and then the values, each a swizzled `RowTile` with
// a row for each token; each token's two exponents; and with an int8 cache the keys' f32 scales and the values'.
// A latent cache has no values: the keys' rows stand for both sides.
//
// A row stands for its numbers times 2^exponent. A byte c is the number (c - 128) / 128 * scale. The exponent is zero
// unless the row's largest number is too large for f16, or so small that the others would lose bits there. So a kernel
// may skip the exponents wherever it finds only zeros, which in a trained model is nearly everywhere.
#pragma once

#include <compare>

#include "gpu/kernels/common/row_tile.h"
#include "ops/batch.h"

namespace bitmill::gpu {

struct KvPage {
  int heads = 0;
  int head_dim = 0;
  KvType type = KvType::f16;
  int latent = 0;

  KvPage() = default;
  explicit KvPage(const KvLayout& layout)
      : heads(static_cast<int>(layout.heads)),
        head_dim(static_cast<int>(layout.head_dim)),
        type(layout.type),
        latent(static_cast<int>(layout.latent)) {}
  auto operator<=>(const KvPage&) const = default;

  static constexpr int kTokens = kPageTokens;
  enum Side { keys, values };
  // The binades in which a row's largest number is kept.
  static constexpr int kLowestBinade = -7;
  static constexpr int kHighestBinade = 14;

  [[nodiscard]] bool quantized() const { return type == KvType::int8; }
  [[nodiscard]] int sides() const { return latent > 0 ? 1 : 2; }
  [[nodiscard]] int value_dim() const { return latent > 0 ? latent : head_dim; }
  [[nodiscard]] int element_bytes() const { return quantized() ? 1 : 2; }
  [[nodiscard]] int row_bytes() const { return head_dim * element_bytes(); }
  [[nodiscard]] int head_bytes() const { return kTokens * (sides() * row_bytes() + 4 + (quantized() ? 8 : 0)); }
  [[nodiscard]] int bytes() const { return heads * head_bytes(); }

  [[nodiscard]] RowTile rows(Bytes head_start, Side side) const {
    return RowTile::swizzled(head_start + side % sides() * kTokens * row_bytes(), row_bytes());
  }
  /// A word of two f16: the key's, then the value's.
  [[nodiscard]] Ptr<uint32_t> exponents(Bytes head_start, U32 slot) const {
    return (head_start + sides() * kTokens * row_bytes()).as<uint32_t>() + slot;
  }
  [[nodiscard]] Ptr<uint16_t> exponent(Bytes head_start, U32 side, U32 slot) const {
    return exponents(head_start, 0).as<uint16_t>() + (slot * 2 + side);
  }
  [[nodiscard]] Ptr<float> scale(Bytes head_start, U32 side, U32 slot) const {
    return exponents(head_start, kTokens).as<float>() + slot + side * kTokens;
  }
};

/// Bytes `low` and `high` of `codes` as f16, before their scale. With 0x64 above it, a byte c is the f16 1024 + c.
inline F16x2 decode_kv_bytes(U32 codes, int low, int high) {
  constexpr HalfPair kOneIn128{0x20002000};
  constexpr HalfPair kMinusNine{0xC880C880};
  return fma(bitcast<HalfPair>(permute(codes, 0x64, 0x4040 | low | high << 8)), kOneIn128, kMinusNine);
}

}  // namespace bitmill::gpu
