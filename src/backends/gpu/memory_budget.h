// Holds a runtime's allocations to `--gpu-memory`.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "ops/device.h"

namespace bitmill::gpu {

class MemoryBudget {
 public:
  /// Runtimes on one card share `used`, which must outlive their buffers.
  explicit MemoryBudget(std::atomic<int64_t>& used) : used_(used) {}

  /// `drivers` of the bytes go to the driver, for which no allocation accounts.
  void limit(int64_t bytes, int64_t drivers) {
    limit_ = bytes;
    drivers_ = drivers;
  }

  [[nodiscard]] MemoryInfo within(MemoryInfo memory) const {
    memory.free = std::clamp<int64_t>(limit_ - drivers_ - used_, 0, memory.free);
    memory.total = std::min(memory.total, limit_);
    return memory;
  }

  /// What `allocate` returns, counted as `bytes` for as long as it lives.
  template <class Allocate>
  Buffer charge(std::string_view device, int64_t bytes, const Allocate& allocate) {
    const int64_t left = limit_ - drivers_ - used_.fetch_add(bytes);
    try {
      if (bytes > left) {
        fail(ErrorKind::out_of_memory, "{} needs {} KiB more, and {} KiB is left of its budget; raise --gpu-memory",
             device, (bytes >> 10) + 1, std::max<int64_t>(left, 0) >> 10);
      }
      Buffer buffer = allocate();
      auto release = [&used = used_, bytes, free = std::move(buffer.get_deleter())](std::byte* data) {
        free(data);
        used -= bytes;
      };
      return {buffer.release(), std::move(release)};
    } catch (...) {
      used_ -= bytes;
      throw;
    }
  }

 private:
  std::atomic<int64_t>& used_;
  int64_t limit_ = INT64_MAX;
  int64_t drivers_ = 0;
};

}  // namespace bitmill::gpu
