// A device that is another, but for how it runs an op.
#pragma once

#include <algorithm>

#include "placement/forwarding_device.h"

namespace bitmill {

class AlteredDevice : public ForwardingDevice {
 public:
  using Run = std::function<void(const Op&)>;

  AlteredDevice(Device& inner, Run run) : ForwardingDevice(inner), run_(std::move(run)) {}

  void run(std::span<const Op> ops, Stream /*stream*/) override { std::ranges::for_each(ops, run_); }

 private:
  Run run_;
};

}  // namespace bitmill
