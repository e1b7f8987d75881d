#include "engine/host_rows.h"

#include <algorithm>

#include "base/error.h"

namespace bitmill {

HostRows::HostRows(Device& device, const HostInputs& inputs, int64_t most_rows) : device_(&device), inputs_(&inputs) {
  if (inputs.width > 0) buffer_ = device.allocate(most_rows * inputs.width * size_of(DType::f32));
}

void HostRows::upload(std::span<const Segment> segments) {
  if (!buffer_) return;
  values_.clear();
  for (const Segment& segment : segments) {
    invariant(segment.text != nullptr && segment.first_slot <= segment.text->size() && segment.tokens[0] >= 0,
              "the host has seen every token of a step that needs its inputs");
    const auto before = segment.text->tokens().first(segment.first_slot);
    tokens_.assign(before.end() - std::min(inputs_->history, segment.first_slot), before.end());
    tokens_.insert(tokens_.end(), segment.tokens.begin(), segment.tokens.end());
    const size_t floats = segment.tokens.size() * inputs_->width;
    values_.resize(values_.size() + floats);
    inputs_->compute(tokens_, std::span(values_).last(floats));
  }
  device_->upload(buffer_.get(), values_.data(), std::ssize(values_) * size_of(DType::f32));
}

}  // namespace bitmill
