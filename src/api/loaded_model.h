// From a MODEL argument to a network on a device.
#pragma once

#include <memory>
#include <string_view>

#include "bitmill/model.h"
#include "engine/engine.h"

namespace bitmill {

class LoadedModel {
 public:
  /// Downloads the model if need be, and checks all that can be checked without a device.
  LoadedModel(std::string_view model, const ModelOptions& options);

  /// Opens the device and moves the weights there. It is a step of its own so that other work can start before it.
  void load(const ModelOptions& options);

  [[nodiscard]] const Checkpoint& checkpoint() const { return checkpoint_; }
  [[nodiscard]] const Network& network() const { return network_; }
  /// These two only after `load`. An engine must not outlive the model.
  [[nodiscard]] Device& device() const { return *device_; }
  [[nodiscard]] std::unique_ptr<Engine> make_engine(int64_t context, int64_t slots) const;

 private:
  KvType kv_type_;
  const Format* quantize_;
  Checkpoint checkpoint_;
  std::unique_ptr<Device> device_;
  Network network_;
};

}  // namespace bitmill
