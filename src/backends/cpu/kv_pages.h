// The layout of KV pages: one `HeadPage` after another.
#pragma once

#include "backends/cpu/kernels.h"

namespace bitmill::cpu {

int64_t kv_page_bytes(const KvLayout& layout);

HeadPage head_page(const KvCache& cache, int64_t page, int64_t head);

/// Returns the scale: a power of two takes the largest number to just under 2^15. `x` is used as scratch.
float store_f16(const Kernels& kernels, std::span<float> x, void* out);

/// Stores one head's key and value at a token of the page. Both are used as scratch.
void store_token(const Kernels& kernels, const HeadPage& page, int64_t token, std::span<float> key,
                 std::span<float> value);

}  // namespace bitmill::cpu
