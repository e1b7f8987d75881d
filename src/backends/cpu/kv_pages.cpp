#include "backends/cpu/kv_pages.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace bitmill::cpu {
namespace {

constexpr int64_t kMaxHeadDim = 512;
constexpr float kLargestF16 = 65504;

int64_t half_bytes(const KvLayout& layout) {
  return kPageTokens * layout.head_dim * (layout.type == KvType::f16 ? 2 : 1);
}

int64_t head_bytes(const KvLayout& layout) {
  return 2 * (half_bytes(layout) + (layout.type == KvType::int8 ? kPageTokens * size_of(DType::f32) : 0));
}

/// Returns the scale.
float store_int8(std::span<const float> x, std::byte* out, int64_t stride) {
  float largest = 0;
  for (const float v : x) largest = std::max(largest, std::abs(v));
  const float inverse = largest > 0x1p-100F ? 127 / largest : 0;
  for (const float v : x) {
    constexpr float kRounder = 0x1.8p23F;  // leaves the nearest integer in the low bits of a sum
    *out = static_cast<std::byte>(std::bit_cast<uint32_t>(v * inverse + kRounder));
    out += stride;
  }
  return largest / 127;
}

/// An infinite key or value would turn every later token into NaN, so they saturate.
void store_f16(const Kernels& kernels, std::span<float> x, void* out) {
  for (size_t first = 0; first < x.size(); first += 16) {  // A fixed count lets the compiler use vectors.
    float* part = x.data() + first;
    for (int i = 0; i < 16; ++i) part[i] = std::min(std::max(part[i], -kLargestF16), kLargestF16);
  }
  kernels.convert({x.data()}, {out, DType::f16}, std::ssize(x));
}

}  // namespace

int64_t kv_page_bytes(const KvLayout& layout) { return layout.heads * head_bytes(layout); }

HeadPage head_page(const KvCache& cache, int64_t page, int64_t head) {
  std::byte* keys = static_cast<std::byte*>(cache.data) + (page * cache.layout.heads + head) * head_bytes(cache.layout);
  std::byte* values = keys + half_bytes(cache.layout);
  if (cache.layout.type == KvType::f16) return {keys, values, nullptr, nullptr};
  auto* scales = reinterpret_cast<float*>(values + half_bytes(cache.layout));
  return {keys, values, scales, scales + kPageTokens};
}

void store_token(const Kernels& kernels, const HeadPage& page, int64_t token, std::span<float> key,
                 std::span<float> value) {
  const int64_t dim = std::ssize(key);
  if (page.key_scales != nullptr) {
    page.key_scales[token] = store_int8(key, page.keys + token, kPageTokens);
    page.value_scales[token] = store_int8(value, page.values + token * dim, 1);
    return;
  }
  uint16_t halves[kMaxHeadDim];
  store_f16(kernels, key, halves);
  auto* column = reinterpret_cast<uint16_t*>(page.keys) + token;
  for (int64_t d = 0; d < dim; ++d) column[d * kPageTokens] = halves[d];
  store_f16(kernels, value, reinterpret_cast<uint16_t*>(page.values) + token * dim);
}

}  // namespace bitmill::cpu
