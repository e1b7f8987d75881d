// Runs a vision tower on a device: views go in as pixels, and come back as vectors.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "models/vision/tower.h"

namespace bitmill {

/// For the thread that runs the device's other programs.
class TowerRunner {
 public:
  /// The tower's weights are on the device, and both outlive the runner.
  TowerRunner(Device& device, const Tower& tower, bool batch_invariant)
      : device_(&device), tower_(&tower), batch_invariant_(batch_invariant) {}

  /// What a run takes beside the weights, which need not be loaded.
  static int64_t bytes(const Device& device, const Tower& tower, Extent view, int64_t views);

  /// The views all have one size. Each gives the rows of its `Tower::output_grid`.
  std::vector<float> run(std::span<const Pixels> views);

 private:
  Device* device_;
  const Tower* tower_;
  bool batch_invariant_;
  Buffer memory_;
  int64_t bytes_ = 0;
  // The last run's. Their positions are still in `memory_`.
  Extent view_;
  int64_t views_ = 0;
};

}  // namespace bitmill
