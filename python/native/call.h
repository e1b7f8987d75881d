// One op on Python's arrays: finds their device and stream, and runs without the GIL.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "python/native/borrowed.h"
#include "python/native/devices.h"

namespace bitmill::python {

/// The first operand chooses the stream, and the device too unless a weight or a cache has.
class Call {
 public:
  explicit Call(const char* op, const OpenDevice* device = nullptr) : op_(op), device_(device) {}

  /// None gives an absent tensor.
  Tensor input(const char* name, nb::handle array, Row row = Row::last_axis) {
    return operand(name, array, row, false);
  }
  Tensor output(const char* name, nb::handle array, Row row = Row::last_axis) {
    return operand(name, array, row, true);
  }

  void run(const std::function<void(const Context&)>& op);

 private:
  struct Staged {
    Tensor host;
    std::shared_ptr<void> copy;
    bool written;
  };

  Tensor operand(const char* name, nb::handle array, Row row, bool written);
  Tensor stage(const Tensor& host, bool written);

  const char* op_;
  const OpenDevice* device_;
  const dl::Exchange* exchange_ = nullptr;  // of the first operand
  void* stream_ = nullptr;
  bool must_wait_ = false;  // some operand's library knows nothing of `stream_`, or errors can be had at no cost
  std::vector<Borrowed> borrowed_;
  std::vector<Staged> staged_;
};

}  // namespace bitmill::python
