// One allocation, cut into layers.
#include "engine/kv_pool.h"

#include "base/sizes.h"

namespace bitmill {
namespace {

int64_t pages_of(const CacheShape& shape, const PoolSize& size) {
  return shape.window > 0 && size.window_pages > 0 ? size.window_pages : size.pages;
}

int64_t cache_bytes(const Device& device, const CacheShape& shape, KvType type, const PoolSize& size) {
  return round_up(checked_mul(pages_of(shape, size), device.kv_page_bytes({shape.heads, shape.head_dim, type})), 256);
}

int64_t state_bytes(int64_t floats, const PoolSize& size) {
  return round_up(checked_mul(size.states, floats * size_of(DType::f32)), 256);
}

}  // namespace

KvPool::KvPool(Device& device, const Network& network, KvType type, const PoolSize& size)
    : memory_(device.allocate(bytes(device, network, type, size))) {
  std::byte* next = memory_.get();
  for (const CacheShape& shape : network.caches) {
    caches_.push_back({next, pages_of(shape, size), {shape.heads, shape.head_dim, type}});
    next += cache_bytes(device, shape, type, size);
  }
  for (const int64_t floats : network.states) {
    states_.push_back({next, DType::f32, size.states, floats});
    next += state_bytes(floats, size);
  }
}

int64_t KvPool::bytes(const Device& device, const Network& network, KvType type, const PoolSize& size) {
  int64_t total = 0;
  for (const CacheShape& shape : network.caches) total += cache_bytes(device, shape, type, size);
  for (const int64_t floats : network.states) total += state_bytes(floats, size);
  return total;
}

}  // namespace bitmill
