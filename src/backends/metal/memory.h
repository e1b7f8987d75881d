// Buffers that the host and the GPU share. The rest of the program knows them by their host addresses.
#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "backends/metal/objc.h"
#include "ops/device.h"

namespace bitmill::metal {

struct Region {
  Owned buffer;
  std::byte* start = nullptr;  // of the buffer
  uint64_t gpu_address = 0;
  // The part of the buffer that was asked for.
  uintptr_t begin = 0;
  uintptr_t end = 0;
  bool read_only = false;

  [[nodiscard]] UInteger offset_of(const void* address) const { return static_cast<const std::byte*>(address) - start; }
};

/// Queued work holds its regions, so that they can be freed without waiting for it.
using SharedRegion = std::shared_ptr<const Region>;

/// Safe to use from several threads.
class Memory {
 public:
  explicit Memory(Id device) : device_(device) {}

  [[nodiscard]] MemoryInfo info() const;
  /// Unknown to `find`.
  [[nodiscard]] SharedRegion new_region(int64_t bytes) const;
  Buffer allocate(int64_t bytes);
  /// Null if Metal will not take the pages. `before_release` must end all work that may read them.
  Buffer map(const std::byte* start, int64_t bytes, std::function<void()> before_release);

  /// The region that holds `address`, or null.
  [[nodiscard]] SharedRegion find(const void* address) const;

 private:
  Id device_;
  mutable std::mutex mutex_;
  std::map<uintptr_t, SharedRegion> allocations_;  // by their start
  std::vector<SharedRegion> views_;                // which may overlap
};

}  // namespace bitmill::metal
