#include "engine/kv_pool.h"

#include <algorithm>

#include "base/error.h"
#include "base/sizes.h"

namespace bitmill {
namespace {

bool has_own_pages(const CacheShape& shape, const PoolSize& size) { return shape.window > 0 && size.window_pages > 0; }

int64_t pages_of(const CacheShape& shape, const PoolSize& size) {
  return has_own_pages(shape, size) ? size.window_pages : size.pages;
}

}  // namespace

KvPool::KvPool(Device& device, const Network& network, KvType type, const PoolSize& size)
    : device_(&device), network_(&network), size_(size), host_states_(size.host_states) {
  for (const int64_t each : bytes(device, network, type, size)) buffers_.push_back(device.allocate(each));
  auto buffer = buffers_.begin();
  for (const CacheShape& shape : network.caches) {
    caches_.push_back({buffer++->get(), pages_of(shape, size), shape.layout(type)});
  }
  for (const int64_t floats : network.states) states_.push_back({buffer++->get(), DType::f32, size.states, floats});
}

std::vector<int64_t> KvPool::bytes(const Device& device, const Network& network, KvType type, const PoolSize& size) {
  const auto keeps_f16 = [&](const CacheShape& shape) { return shape.layout(type).type != type; };
  if (!network.caches.empty() && std::ranges::all_of(network.caches, keeps_f16)) {
    fail(ErrorKind::unsupported, "this model caches a latent, which cannot be int8; use an f16 cache");
  }
  std::vector<int64_t> bytes;
  for (const CacheShape& shape : network.caches) {
    bytes.push_back(checked_mul(pages_of(shape, size), device.kv_page_bytes(shape.layout(type))));
  }
  for (const int64_t floats : network.states) bytes.push_back(checked_mul(size.states, floats * size_of(DType::f32)));
  return bytes;
}

void KvPool::transfer(const Transfer& transfer) {
  using enum Transfer::Kind;
  if (transfer.kind == page || transfer.kind == window_page) return copy_page(transfer);
  auto& copies = host_states_[transfer.kind == state_to_host ? transfer.to : transfer.from];
  for (size_t layer = 0; layer < states_.size(); ++layer) {
    const Tensor row = states_[layer].row_range(transfer.kind == state_to_host ? transfer.from : transfer.to, 1);
    const int64_t bytes = row.cols * size_of(row.dtype);
    if (layer == copies.size()) copies.push_back(device_->make_readback(bytes));
    if (transfer.kind == state_to_host) {
      copies[layer]->start(row.data, bytes);
    } else {
      device_->upload(row.data, copies[layer]->wait().data(), bytes);
    }
  }
}

void KvPool::copy_page(const Transfer& transfer) {
  for (size_t layer = 0; layer < caches_.size(); ++layer) {
    if (has_own_pages(network_->caches[layer], size_) != (transfer.kind == Transfer::Kind::window_page)) continue;
    auto* const pages = static_cast<std::byte*>(caches_[layer].data);
    const int64_t bytes = device_->kv_page_bytes(caches_[layer].layout);
    device_->copy(pages + transfer.to * bytes, pages + transfer.from * bytes, bytes);
  }
}

}  // namespace bitmill
