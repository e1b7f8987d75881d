// Memory on huge pages, where the system has them: streaming through 4 KB pages misses the TLB on every one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "ops/device.h"

namespace bitmill::cpu {

/// Pages become resident when they are first touched. Throws `out_of_memory`.
Buffer allocate_pages(int64_t bytes);

/// Packs weights end to end into large mappings, since a tensor of a few megabytes would fill few huge pages alone.
/// A buffer gives its pages back when it is freed.
class WeightArena {
 public:
  Buffer allocate(int64_t bytes);

 private:
  std::weak_ptr<std::byte> slab_;
  int64_t used_ = 0;
};

}  // namespace bitmill::cpu
