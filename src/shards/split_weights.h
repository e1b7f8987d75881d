// Rank 0's stand-in for weights that lie on the ranks.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "shards/split.h"

namespace bitmill::shards {

/// One rank's part, which that rank knows by its id.
struct RankWeights final : Weights {
  RankWeights(const Device& device, const WeightShape& shape, uint64_t its_id) : Weights(device, shape), id(its_id) {}

  uint64_t id;
};

struct SplitWeights final : Weights {
  /// `free` is called at the end of its life, and may be empty.
  SplitWeights(const Device& device, const WeightSource& whole, const WeightSplit& split, int ranks, uint64_t id,
               std::function<void()> free = {})
      : Weights(device, shape_of(whole)), axis(split.axis), free_(std::move(free)) {
    if (axis == WeightSplit::Axis::columns) sections.push_back(split.bounds(shape().cols, ranks));
    for (int64_t i = 0; axis == WeightSplit::Axis::rows && i < (whole.gated ? 1 : shape().parts); ++i) {
      sections.push_back(split.bounds(whole.parts[i].rows, ranks));
    }
    for (int rank = 0; rank < ranks; ++rank) {
      const Slice own = slice(whole, split, rank, ranks, false);
      parts.push_back(own.source.parts.empty() ? nullptr
                                               : std::make_unique<RankWeights>(device, shape_of(own.source), id));
    }
  }
  ~SplitWeights() override {
    if (free_) free_();
  }

  WeightSplit::Axis axis;
  /// By rows: how the outputs of each part are dealt out. By columns: how the inputs are.
  std::vector<Bounds> sections;
  std::vector<std::unique_ptr<RankWeights>> parts;  // of each rank; null for one that has nothing

 private:
  std::function<void()> free_;
};

}  // namespace bitmill::shards
