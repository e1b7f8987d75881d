#include "backends/cpu/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>

#include "base/error.h"
#include "base/resources.h"
#include "base/sizes.h"

namespace bitmill::cpu {
namespace {

constexpr int64_t kAlignment = 256;
constexpr int64_t kHugePage = 2 << 20;
constexpr int64_t kSlabBytes = 256 << 20;

[[noreturn]] void fail_to_allocate(int64_t bytes) {
  fail(ErrorKind::out_of_memory, "cpu: cannot allocate {} MB with {} MB available; use a smaller model or context",
       bytes >> 20, host_memory().available >> 20);
}

std::byte* align_up(std::byte* address, int64_t step) {
  return reinterpret_cast<std::byte*>(round_up(reinterpret_cast<intptr_t>(address), step));
}

void give_back(std::byte* data, int64_t bytes) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  std::byte* first = align_up(data, page);
  const int64_t length = (data + bytes - first) / page * page;
  if (length > 0) madvise(first, length, MADV_DONTNEED);
}

}  // namespace

Buffer allocate_pages(int64_t bytes) {
  if (bytes < 0) fail(ErrorKind::invalid_argument, "cpu: cannot allocate {} bytes", bytes);
  if (bytes < kHugePage) {
    void* data = operator new(bytes, std::align_val_t{kAlignment}, std::nothrow);
    if (data == nullptr) fail_to_allocate(bytes);
    return {static_cast<std::byte*>(data), [](std::byte* p) { operator delete(p, std::align_val_t{kAlignment}); }};
  }
  static const int64_t total = host_memory().total;
  if (bytes > std::max(total, kSlabBytes)) fail_to_allocate(bytes);
  const int64_t mapped = bytes + kHugePage;
  void* base = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) fail_to_allocate(bytes);
  std::byte* data = align_up(static_cast<std::byte*>(base), kHugePage);
#if defined(MADV_HUGEPAGE)
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return {data, [base, mapped](std::byte* /*data*/) { munmap(base, mapped); }};
}

Buffer WeightArena::allocate(int64_t bytes) {
  if (bytes < kHugePage / 16 || bytes > kSlabBytes / 4) return allocate_pages(bytes);
  std::shared_ptr<std::byte> slab = slab_.lock();
  if (!slab || used_ + bytes > kSlabBytes) {
    slab_ = slab = allocate_pages(kSlabBytes);
    used_ = 0;
  }
  std::byte* data = slab.get() + used_;
  used_ += round_up(bytes, kAlignment);
  return {data, [slab, bytes](std::byte* p) { give_back(p, bytes); }};
}

}  // namespace bitmill::cpu
