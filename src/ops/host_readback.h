// The readback of a device whose memory is the host's, and whose work is done when the call returns.
#pragma once

#include "ops/device.h"

namespace bitmill {

class HostReadback final : public Readback {
 public:
  explicit HostReadback(Device& device) : device_(device) {}

  void start(const void* from, int64_t bytes) override {
    const auto* first = static_cast<const std::byte*>(from);
    bytes_.assign(first, first + bytes);
  }

  std::span<const std::byte> wait() override {
    device_.synchronize({});
    return bytes_;
  }

 private:
  Device& device_;
  std::vector<std::byte> bytes_;
};

}  // namespace bitmill
