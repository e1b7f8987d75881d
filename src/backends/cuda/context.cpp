#include "backends/cuda/context.h"

#include <sys/mman.h>

#include <algorithm>

#include "base/error.h"
#include "base/parallel.h"
#include "base/resources.h"
#include "base/sizes.h"
#include "gpu/ptx/printer.h"

namespace bitmill::cuda {

// A failure here leaves no context current, which the call that follows reports.
Context::Scope::Scope(const Context& context) {
  driver().push_context.attempt(context.handle_);
  driver().exchange_capture_mode.attempt(&mode_);
}

Context::Scope::~Scope() {
  Handle popped = nullptr;
  driver().exchange_capture_mode.attempt(&mode_);
  driver().pop_context.attempt(&popped);
}

Context::Context(int ordinal) : ordinal_(ordinal) {
  driver().version(&driver_version_);
  if (driver_version_ < gpu::kOldestDriver) {
    fail(ErrorKind::device, "the NVIDIA driver is for CUDA {}.{}; update it to one for CUDA {} or later",
         driver_version_ / 1000, driver_version_ % 1000 / 10, gpu::kOldestDriver / 1000);
  }
  driver().init(0);
  int count = 0;
  driver().device_count(&count);
  if (ordinal >= count) fail(ErrorKind::device, "there is no cuda:{}; the driver sees {} GPU(s)", ordinal, count);
  driver().device(&device_, ordinal);
  if (const int major = attribute(DeviceAttribute::major_version); major < 8) {
    fail(ErrorKind::unsupported, "cuda:{} ({}) has compute capability {}.{}; the kernels need 8.0 (Ampere) or later",
         ordinal, card_name(), major, attribute(DeviceAttribute::minor_version));
  }
  if (attribute(DeviceAttribute::has_memory_pools) == 0) {
    fail(ErrorKind::unsupported, "the driver gives cuda:{} ({}) no memory pools", ordinal, card_name());
  }
  driver().retain_context(&handle_, device_);
}

std::string Context::card_name() const {
  std::array<char, 256> name{};
  driver().device_name(name.data(), name.size() - 1, device_);
  return name.data();
}

int Context::attribute(DeviceAttribute which) const {
  int value = 0;
  driver().device_attribute(&value, which, device_);
  return value;
}

Owned Context::own(Handle handle, const Function<Handle>& destroy) const {
  return {handle, [this, &destroy](Handle owned) {
            const Scope scope(*this);
            destroy.attempt(owned);
          }};
}

Owned Context::new_stream() const {
  const Scope scope(*this);
  Handle stream = nullptr;
  driver().create_stream(&stream, StreamFlags::non_blocking);
  return own(stream, driver().destroy_stream);
}

Owned Context::new_event() const {
  const Scope scope(*this);
  Handle event = nullptr;
  driver().create_event(&event, EventFlags::no_timing);
  return own(event, driver().destroy_event);
}

Buffer Context::allocate_pinned(int64_t bytes) const {
  const Scope scope(*this);
  void* data = nullptr;
  driver().allocate_pinned(&data, std::max<int64_t>(bytes, 1));
  return {static_cast<std::byte*>(data), [this](std::byte* owned) {
            const Scope freeing(*this);
            driver().free_pinned.attempt(owned);
          }};
}

// Most of the driver's own time to pin goes on faulting pages in, which several threads do sooner.
Buffer Context::allocate_pinned_pages(int64_t bytes) const {
  constexpr int64_t kPage = 4096;
  constexpr int64_t kHugePage = 2 << 20;
  const int64_t size = round_up(std::max<int64_t>(bytes, 1), kPage);
  const auto refuse = [&] {
    fail(ErrorKind::out_of_memory, "{} MiB of host memory cannot be pinned, with {} MiB available", (size >> 20) + 1,
         host_memory().available >> 20);
  };
  if (size > host_memory().available) refuse();
  void* base = mmap(nullptr, size + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) refuse();
  const std::shared_ptr<void> mapping(base, [size](void* start) { munmap(start, size + kHugePage); });
  auto* data = reinterpret_cast<std::byte*>(round_up(reinterpret_cast<intptr_t>(base), kHugePage));
#if defined(MADV_HUGEPAGE)
  madvise(data, size, MADV_HUGEPAGE);
#endif
  parallel_for(ceil_div(size, kHugePage), [&](int64_t i) {
    for (int64_t at = i * kHugePage; at < std::min(size, (i + 1) * kHugePage); at += kPage) data[at] = std::byte{};
  });

  const Scope scope(*this);
  if (driver().pin.attempt(data, size, PinFlags::portable_and_mapped) != 0) refuse();
  Buffer buffer(data, [this, mapping](std::byte* owned) {
    const Scope freeing(*this);
    driver().unpin.attempt(owned);
  });
  void* on_device = nullptr;
  if (driver().address_on_device.attempt(&on_device, data, 0) != 0 || on_device != data) refuse();
  return buffer;
}

}  // namespace bitmill::cuda
