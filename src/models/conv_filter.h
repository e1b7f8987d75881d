// A short causal convolution: its weights, and its entry in `Network::states`.
#pragma once

#include <string>
#include <string_view>

#include "models/blocks.h"

namespace bitmill {

class ConvFilter {
 public:
  /// The setting `taps_key` counts the taps, which lie `step` tokens apart.
  ConvFilter(Builder& model, const std::string& name, int64_t channels, std::string_view taps_key, int64_t step = 1);

  /// Completes the op, with a new y if it has none, and returns y.
  Tensor emit(Graph& g, ShortConv op) const;

 private:
  VectorId filter_;
  VectorId bias_;
  size_t state_ = 0;
};

}  // namespace bitmill
