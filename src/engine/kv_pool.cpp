// One allocation, cut into layers and pages.
#include "engine/kv_pool.h"

#include <numeric>

#include "base/sizes.h"

namespace bitmill {

KvPool::KvPool(Device& device, const Network& network, KvType type, int64_t pages, int64_t ring_pages) : free_(pages) {
  std::iota(free_.rbegin(), free_.rend(), 0);
  const auto pages_of = [&](const CacheShape& shape) {
    return shape.window > 0 && ring_pages > 0 ? ring_pages : pages;
  };
  const auto layer_bytes = [&](const CacheShape& shape) {
    return round_up(pages_of(shape) * device.kv_page_bytes({shape.heads, shape.head_dim, type}), 256);
  };
  int64_t total = 0;
  for (const CacheShape& shape : network.caches) total += layer_bytes(shape);
  memory_ = device.allocate(total);
  std::byte* next = memory_.get();
  for (const CacheShape& shape : network.caches) {
    caches_.push_back({next, pages_of(shape), {shape.heads, shape.head_dim, type}});
    next += layer_bytes(shape);
  }
}

int64_t KvPool::page_bytes(const Device& device, const Network& network, KvType type, bool windowed) {
  int64_t total = 0;
  for (const CacheShape& shape : network.caches) {
    if ((shape.window > 0) == windowed) total += device.kv_page_bytes({shape.heads, shape.head_dim, type});
  }
  return total;
}

void KvPool::fit(std::vector<int32_t>& pages, int64_t tokens) {
  const auto move_one = [](std::vector<int32_t>& from, std::vector<int32_t>& to) {
    invariant(!from.empty(), "the pool has a page for every token of every sequence");
    to.push_back(from.back());
    from.pop_back();
  };
  const int64_t needed = ceil_div(tokens, kPageTokens);
  while (std::ssize(pages) < needed) move_one(free_, pages);
  while (std::ssize(pages) > needed) move_one(pages, free_);
}

}  // namespace bitmill
