#include "backends/metal/memory.h"

#include <unistd.h>

#include <algorithm>
#include <bit>

#include "base/sizes.h"

namespace bitmill::metal {
namespace {

/// Kernels are generated for the alignment of host addresses, up to this.
constexpr uint64_t kWidestAccess = 16;

SharedRegion describe(Owned buffer, const std::byte* begin, int64_t bytes) {
  auto* start = static_cast<std::byte*>(methods().contents(buffer.get()));
  const uint64_t gpu_address = methods().gpu_address(buffer.get());
  if (start == nullptr || (std::bit_cast<uintptr_t>(start) | gpu_address) % kWidestAccess != 0) {
    fail(ErrorKind::device, "Metal gave a buffer that the host cannot reach, or that is not aligned to {} bytes",
         kWidestAccess);
  }
  const auto first = std::bit_cast<uintptr_t>(begin != nullptr ? begin : start);
  return std::make_shared<Region>(
      Region{std::move(buffer), start, gpu_address, first, first + bytes, begin != nullptr});
}

}  // namespace

MemoryInfo Memory::info() const {
  const auto total = static_cast<int64_t>(methods().working_set_bytes(device_));
  return {.free = std::max<int64_t>(0, total - static_cast<int64_t>(methods().allocated_bytes(device_))),
          .total = total,
          .is_hosts = true,
          .largest_buffer = static_cast<int64_t>(methods().longest_buffer(device_))};
}

SharedRegion Memory::new_region(int64_t bytes) const {
  const Pool pool;
  const auto longest = static_cast<int64_t>(methods().longest_buffer(device_));
  bytes = bytes == 0 ? 1 : bytes;
  Owned buffer(bytes > 0 && bytes <= longest ? methods().new_buffer(device_, bytes, kStorageShared) : nullptr);
  if (!buffer) {
    fail(ErrorKind::out_of_memory,
         "metal is out of memory: {} MiB more is needed, {} MiB is free, and one buffer holds at most {} MiB",
         (bytes >> 20) + 1, info().free >> 20, longest >> 20);
  }
  return describe(std::move(buffer), nullptr, bytes);
}

Buffer Memory::allocate(int64_t bytes) {
  const SharedRegion region = new_region(bytes);
  const std::scoped_lock lock(mutex_);
  allocations_[region->begin] = region;
  return {region->start, [this](std::byte* start) {
            const Pool pool;
            const std::scoped_lock freeing(mutex_);
            allocations_.erase(std::bit_cast<uintptr_t>(start));
          }};
}

Buffer Memory::map(const std::byte* start, int64_t bytes, std::function<void()> before_release) {
  // Metal takes whole pages. The mapping has them, even where the file ends within one.
  const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const uintptr_t before = std::bit_cast<uintptr_t>(start) % page;
  const uintptr_t length = round_up(before + bytes, page);
  const Pool pool;
  if (length > methods().longest_buffer(device_)) return {};
  Owned buffer(methods().new_buffer_in_place(device_, start - before, length, kStorageShared, nullptr));
  if (!buffer) return {};
  const std::scoped_lock lock(mutex_);
  const Region* region = views_.emplace_back(describe(std::move(buffer), start, bytes)).get();
  return {const_cast<std::byte*>(start), [this, region, wait = std::move(before_release)](std::byte*) {
            wait();
            const Pool freeing_pool;
            const std::scoped_lock freeing(mutex_);
            std::erase_if(views_, [&](const SharedRegion& view) { return view.get() == region; });
          }};
}

SharedRegion Memory::find(const void* address) const {
  const auto at = std::bit_cast<uintptr_t>(address);
  const std::scoped_lock lock(mutex_);
  const auto after = allocations_.upper_bound(at);
  if (after != allocations_.begin() && at < std::prev(after)->second->end) return std::prev(after)->second;
  // Kernels read on from an address, so the view that reaches furthest serves any of them.
  SharedRegion best;
  for (const SharedRegion& view : views_) {
    if (view->begin <= at && at < view->end && (!best || view->end > best->end)) best = view;
  }
  return best;
}

}  // namespace bitmill::metal
