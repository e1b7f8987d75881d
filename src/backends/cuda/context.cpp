#include "backends/cuda/context.h"

#include <algorithm>

#include "base/error.h"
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

}  // namespace bitmill::cuda
