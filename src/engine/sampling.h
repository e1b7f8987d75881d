// How tokens are drawn.
#pragma once

#include <cstdint>
#include <optional>

#include "io/checkpoint.h"
#include "ops/sampling.h"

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

/// They change the logits before a draw, in this order, and the bias is added after them.
struct Penalties {
  float repetition = 1;  // divides the positive logits of tokens in the prompt or the answer, and multiplies the others
  float frequency = 0;   // is taken off for each time that a token is in the answer so far
  float presence = 0;    // is taken off once if it is there at all
  int64_t window = INT64_MAX;  // they see only this many of the last tokens

  /// Throws `invalid_argument` for a value out of range.
  void check() const;
  [[nodiscard]] bool any() const { return repetition != 1 || frequency != 0 || presence != 0; }
};

constexpr int64_t kMaxBiases = 1024;  // of one request

struct TokenBias {
  int32_t token = 0;
  float bias = 0;
};

}  // namespace bitmill
