#include "backends/cpu/context.h"

#include "backends/cpu/memory.h"

namespace bitmill::cpu {

void Context::reserve(ScratchSize size) {
  if (size.shared > size_.shared) {
    shared_ = allocate_pages(size.shared);
    size_.shared = size.shared;
  }
  if (size.each_thread > size_.each_thread) {
    private_ = allocate_pages(checked_mul(size.each_thread, pool.threads()));
    size_.each_thread = size.each_thread;
  }
}

}  // namespace bitmill::cpu
