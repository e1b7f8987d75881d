// The order within a page of the KV cache. For each head: the keys [token][head_dim], the values likewise, and with
// an int8 cache the keys' f32 scales [token] and the values'. An int8 element is round(value / scale) + 128, unsigned.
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

  [[nodiscard]] Bytes head(Bytes cache, U32 page, U32 index) const {
    return cache + mul_wide(page, bytes()) + index * head_bytes();
  }
  [[nodiscard]] Bytes row(Bytes head_start, Side side, U32 slot) const {
    return head_start + slot * row_bytes() + side * kTokens * row_bytes();
  }
  [[nodiscard]] Ptr<float> scale(Bytes head_start, Side side, U32 slot) const {
    return (head_start + 2 * kTokens * row_bytes()).as<float>() + slot + side * kTokens;
  }
};

}  // namespace bitmill::gpu
