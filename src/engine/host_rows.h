// A step's `HostInputs`, on their way to the device.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/step_layout.h"

namespace bitmill {

/// Does nothing for a network that has no such inputs.
class HostRows {
 public:
  HostRows(Device& device, const HostInputs& inputs, int64_t most_rows);

  /// For `Step::host_inputs`.
  [[nodiscard]] Tensor view(int64_t rows) const { return {buffer_.get(), DType::f32, rows, inputs_->width}; }
  /// Each segment has its text, and the host knows all its tokens.
  void upload(std::span<const Segment> segments);

 private:
  Device* device_;
  const HostInputs* inputs_;
  Buffer buffer_;
  std::vector<int32_t> tokens_;
  std::vector<float> values_;
};

}  // namespace bitmill
