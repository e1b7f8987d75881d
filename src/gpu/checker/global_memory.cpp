#include "gpu/checker/global_memory.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/sizes.h"

namespace bitmill::gpu::checker {

std::byte* GlobalMemory::allocate(int64_t bytes) {
  constexpr int64_t kAlignment = 256;
  constexpr int64_t kGap = 4096;  // so that an overrun seldom lands in the next allocation
  Allocation allocation{.size = static_cast<uint64_t>(bytes)};
  allocation.data.reset(static_cast<std::byte*>(std::aligned_alloc(kAlignment, round_up(bytes, kAlignment) + kGap)));
  allocation.history.reset(static_cast<uint8_t*>(std::calloc(bytes + 1, 1)));
  std::byte* data = allocation.data.get();
  if (data == nullptr || allocation.history == nullptr) return nullptr;
  std::memset(data, kPoison, bytes);
  allocations_.emplace(std::bit_cast<uint64_t>(data), std::move(allocation));
  allocated_bytes_ += bytes;
  return data;
}

void GlobalMemory::free(const std::byte* data) {
  const auto found = allocations_.find(std::bit_cast<uint64_t>(data));
  invariant(found != allocations_.end(), "freeing what was not allocated");
  allocated_bytes_ -= static_cast<int64_t>(found->second.size);
  allocations_.erase(found);
  recent_ = {};
}

GlobalMemory::Region GlobalMemory::nearest(uint64_t address) const {
  const auto after = allocations_.upper_bound(address);
  if (after == allocations_.begin()) return {};
  const auto& [start, allocation] = *std::prev(after);
  return {start, allocation.size, allocation.history.get()};
}

std::string GlobalMemory::describe(uint64_t address) const {
  const Region region = nearest(address);
  if (region.history == nullptr) return fmt::format("global address {:#x}", address);
  return fmt::format("offset {} of a global allocation of {} bytes", address - region.start, region.size);
}

void GlobalMemory::note_kernel_write(uint8_t* history, int bytes) {
  for (int i = 0; i < bytes; ++i) history[i] |= kWritten | kByThisLaunch;
  if (!launch_writes_.empty() && std::to_address(launch_writes_.back().end()) == history) {
    launch_writes_.back() = {launch_writes_.back().data(), history + bytes};
  } else {
    launch_writes_.emplace_back(history, bytes);
  }
}

void GlobalMemory::settle_earlier_launches() {
  for (; settled_writes_ < chain_writes_.size(); ++settled_writes_) {
    std::ranges::fill(chain_writes_[settled_writes_], uint8_t{kWritten | kByEndedLaunch});
  }
}

void GlobalMemory::end_launch() {
  for (const std::span<uint8_t> bytes : launch_writes_) std::ranges::fill(bytes, uint8_t{kWritten | kByEarlierLaunch});
  chain_writes_.insert(chain_writes_.end(), launch_writes_.begin(), launch_writes_.end());
  launch_writes_.clear();
}

void GlobalMemory::end_chain() {
  end_launch();
  for (const std::span<uint8_t> bytes : chain_writes_) std::ranges::fill(bytes, kWritten);
  chain_writes_.clear();
  settled_writes_ = 0;
}

}  // namespace bitmill::gpu::checker
