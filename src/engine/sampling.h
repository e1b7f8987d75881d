// How tokens are drawn.
#pragma once

#include <cstdint>
#include <optional>

#include "io/checkpoint.h"
#include "ops/ops.h"

namespace bitmill {

/// The fields mean what those of `SampleSettings` do.
struct Sampling {
  float temperature = 0;
  int32_t top_k = 0;
  float top_p = 1;
  float min_p = 0;
  uint64_t seed = 0;

  /// Throws `invalid_argument` for a value out of range.
  void check() const;
  /// A draw depends on the seed and its position alone, not on the batch or on what was cached.
  [[nodiscard]] SampleSettings at(int64_t position) const;
};

/// What the checkpoint's publisher recommends, in generation_config.json or GGUF's `general.sampling`.
std::optional<Sampling> recommended_sampling(const Checkpoint& checkpoint);

}  // namespace bitmill
