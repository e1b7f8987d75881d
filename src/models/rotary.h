// Rotary position embeddings: from a model's settings to the frequency of each pair.
#pragma once

#include <cstdint>

#include "models/builder.h"

namespace bitmill {

struct Rotary {
  VectorId frequencies;
  bool adjacent = false;
  float magnitude = 1;
};

/// Gemma has separate settings for its two kinds of layer.
enum class RotaryLayers { all, global, sliding };

/// Pairs are (i, i + d/2) unless the config says otherwise. YaRN also extends the network's context.
/// `default_share` is the part of a head that turns.
Rotary read_rotary(Builder& model, int64_t head_dim, double default_base, RotaryLayers layers = RotaryLayers::all,
                   double default_share = 1);

}  // namespace bitmill
