// Which of a checkpoint's tensors the adapters change. An adapter of either kind fits a checkpoint of any kind.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "io/adapter.h"
#include "quant/matrix.h"

namespace bitmill {

class Builder;

struct AdaptedTensor {
  std::string name;                          // as the first adapter to change it has it
  Matrix matrix;                             // a stored tensor, or a piece of a fused one
  std::map<int64_t, LowRankUpdate> updates;  // by adapter; rows and columns are in the order of `matrix`
  int64_t placed_rows = 0;                   // that the network's weights have taken so far
};

/// Throws if an update has no matrix of its shape among the model's layers.
std::vector<AdaptedTensor> find_adapted_tensors(Builder& model, std::span<const Adapter> adapters);

}  // namespace bitmill
