#include "bitmill/context.h"

#include "api/access.h"
#include "api/own_process.h"
#include "backends/devices.h"
#include "base/error.h"

namespace bitmill {
namespace {

using detail::Access;

void check_copy(const char* name, const Device& device, const void* on_device, const void* on_host, int64_t bytes) {
  constexpr auto kInvalid = ErrorKind::invalid_argument;
  if (bytes < 0) fail(kInvalid, "{}: the size is {}", name, bytes);
  if (on_device == nullptr || on_host == nullptr) fail(kInvalid, "{}: an address is null", name);
  if (!device.can_access(on_device)) fail(kInvalid, "{}: the address is not in the memory of {}", name, device.name());
}

}  // namespace

Context::Context(std::string_view device, int threads)
    : state_(new detail::ContextState{open_device(device, threads)}, detail::DeleteInOwnProcess()) {}

std::string Context::device() const { return Access::device(*this).name(); }

Context Context::on_stream(void* stream) const {
  Context other = *this;
  if (device().starts_with("cuda")) other.stream_ = stream;
  return other;
}

std::shared_ptr<void> Context::allocate(int64_t bytes) const {
  if (bytes <= 0) fail(ErrorKind::invalid_argument, "allocate: the size is {}, and must be positive", bytes);
  using Owner = std::pair<Context, Buffer>;  // The buffer is freed first.
  const auto owner = std::make_shared<Owner>(*this, Access::device(*this).allocate(bytes));
  return {owner, owner->second.get()};
}

void Context::upload(void* to, const void* from, int64_t bytes) const {
  if (bytes == 0) return;
  Device& device = Access::device(*this);
  check_copy("upload", device, to, from, bytes);
  synchronize();
  device.upload(to, from, bytes);
  device.synchronize({});
}

void Context::download(void* to, const void* from, int64_t bytes) const {
  if (bytes == 0) return;
  Device& device = Access::device(*this);
  check_copy("download", device, from, to, bytes);
  synchronize();
  device.download(to, from, bytes);
}

void Context::synchronize() const { Access::device(*this).synchronize(stream_); }

}  // namespace bitmill
