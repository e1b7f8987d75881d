#include "backends/cpu/kv_pages.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace bitmill::cpu {
namespace {

constexpr int64_t kMaxHeadDim = 576;

int64_t half_bytes(const KvLayout& layout) {
  return kPageTokens * layout.head_dim * (layout.type == KvType::f16 ? 2 : 1);
}

int64_t head_bytes(const KvLayout& layout) {
  return layout.sides() * (half_bytes(layout) + kPageTokens * size_of(DType::f32));
}

/// The bits of the largest magnitude. They order as magnitudes do, and a NaN comes out on top.
int32_t largest_bits(std::span<const float> x) {
  int32_t largest[16] = {};
  for (size_t first = 0; first < x.size(); first += 16) {  // A fixed count lets the compiler use vectors.
    for (size_t i = 0; i < 16; ++i) largest[i] = std::max(largest[i], std::bit_cast<int32_t>(x[first + i]) & INT32_MAX);
  }
  return *std::ranges::max_element(largest);
}

/// Returns the scale.
float store_int8(std::span<const float> x, std::byte* out, int64_t stride) {
  const auto largest = std::bit_cast<float>(largest_bits(x));
  const float inverse = largest > 0x1p-119F ? 127 / largest : 0;
  for (const float v : x) {
    constexpr float kRounder = 0x1.8p23F;  // leaves the nearest integer in the low bits of a sum
    *out = static_cast<std::byte>(std::bit_cast<uint32_t>(v * inverse + kRounder));
    out += stride;
  }
  return largest / 127;
}

}  // namespace

float store_f16(const Kernels& kernels, std::span<float> x, void* out) {
  constexpr int32_t kBias = 127;
  const int32_t exponent = std::max((largest_bits(x) >> 23) - kBias - 14, -100);
  const auto inverse = std::bit_cast<float>((kBias - exponent) << 23);
  for (size_t first = 0; first < x.size(); first += 16) {
    for (size_t i = 0; i < 16; ++i) x[first + i] *= inverse;
  }
  kernels.convert({x.data()}, {out, DType::f16}, std::ssize(x));
  return std::bit_cast<float>((kBias + exponent) << 23);
}

int64_t kv_page_bytes(const KvLayout& layout) { return layout.heads * head_bytes(layout); }

HeadPage head_page(const KvCache& cache, int64_t page, int64_t head) {
  std::byte* keys = static_cast<std::byte*>(cache.data) + (page * cache.layout.heads + head) * head_bytes(cache.layout);
  std::byte* values = keys + half_bytes(cache.layout);
  if (cache.layout.latent > 0) {
    auto* both = reinterpret_cast<float*>(values);
    return {keys, nullptr, both, both, cache.layout.type};
  }
  auto* scales = reinterpret_cast<float*>(values + half_bytes(cache.layout));
  return {keys, values, scales, scales + kPageTokens, cache.layout.type};
}

void store_token(const Kernels& kernels, const HeadPage& page, int64_t token, std::span<float> key,
                 std::span<float> value) {
  const int64_t dim = std::ssize(key);
  if (page.type == KvType::int8) {
    page.key_scales[token] = store_int8(key, page.keys + token, kPageTokens);
    page.value_scales[token] = store_int8(value, page.values + token * dim, 1);
    return;
  }
  uint16_t halves[kMaxHeadDim];
  page.key_scales[token] = store_f16(kernels, key, halves);
  auto* column = reinterpret_cast<uint16_t*>(page.keys) + token;
  for (int64_t d = 0; d < dim; ++d) column[d * kPageTokens] = halves[d];
  if (page.values == nullptr) return;
  page.value_scales[token] = store_f16(kernels, value, reinterpret_cast<uint16_t*>(page.values) + token * dim);
}

}  // namespace bitmill::cpu
