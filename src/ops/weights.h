// Weights on a device.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "quant/matrix.h"

namespace bitmill {

class Device;

/// What becomes one `Weights`: for each expert, one or more matrices with the same K whose outputs lie side by side.
/// Q, K and V are three parts, and may differ in format. Every expert has the same shapes and formats.
struct WeightSource {
  std::vector<Matrix> parts;  // all of expert 0's, then all of expert 1's, ...
  int64_t experts = 1;
  /// Two parts, gate and up, of one shape and format. A matmul gives `activation(gate) * up`.
  bool gated = false;
  /// Called once `prepare` has no more use for a part's bytes, so that the owner can give the pages back. Optional.
  /// Never called by a back end that goes on reading them.
  std::function<void(const Matrix&)> consumed;
  /// The parts lie in a mapped file that outlives the weights, so a device that shares the host's memory need not copy.
  bool mapped = false;

  [[nodiscard]] int64_t parts_per_expert() const { return static_cast<int64_t>(parts.size()) / experts; }
};

struct WeightShape {
  int64_t experts = 1;
  int64_t rows = 0;  // of one expert, all parts together
  int64_t cols = 0;
  bool gated = false;
  int64_t parts = 1;  // of one expert

  [[nodiscard]] int64_t outputs() const { return gated ? rows / 2 : rows; }
};

/// Checks that the parts fit together, and throws if not.
WeightShape shape_of(const WeightSource& source);

/// Each back end derives its own, in whatever layout its kernels want. Immutable.
class Weights {
 public:
  Weights(const Device& device, WeightShape shape) : device_(&device), shape_(shape) {}
  virtual ~Weights() = default;
  Weights(const Weights&) = delete;
  Weights& operator=(const Weights&) = delete;

  [[nodiscard]] const Device& device() const { return *device_; }
  [[nodiscard]] const WeightShape& shape() const { return shape_; }

 private:
  const Device* device_;
  WeightShape shape_;
};

/// One matrix of a `Weights`: the only one, or one expert of a stack. A matmul with expert ids ignores `expert`.
struct WeightView {
  const Weights* weights = nullptr;
  int64_t expert = 0;
};

}  // namespace bitmill
