// The devices that Python has opened. A weight runs only on the context that prepared it, so there is one for each
// name.
#pragma once

#include <string>

#include "bitmill/context.h"

namespace bitmill::python {

constexpr int kOnHost = -1;

struct OpenDevice {
  Context context;
  std::string name;
  int place = kOnHost;  // where its callers' arrays lie: the host, or the CUDA card of this number
  bool staged = false;  // it has memory of its own that no array library shares, so operands are copied
};

// These need the GIL. A device stays open until the process ends.
const OpenDevice& device_named(const std::string& name);
const OpenDevice& device_at(int place);
/// For CPU devices opened from now on.
void set_threads(int count);

std::string name_of_place(int place);

}  // namespace bitmill::python
