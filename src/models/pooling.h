// How an encoder's rows become one vector.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "models/settings.h"

namespace bitmill {

struct Pooling {
  enum class Kind { mean, first_token };
  Kind kind = Kind::mean;
  bool normalize = false;  // to unit length

  /// `rows` is [tokens, width].
  [[nodiscard]] std::vector<float> apply(std::span<const float> rows, int64_t width) const;
};

/// From GGUF's `pooling_type`, or from the files of sentence-transformers.
Pooling read_pooling(const Checkpoint& checkpoint);

}  // namespace bitmill
