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

/// Some families have settings of their own for `sliding` layers. YaRN also extends the network's context.
Rotary read_rotary(Builder& model, int64_t head_dim, bool sliding = false);

/// Its two halves, for a family with a kind of scaling of its own: the frequencies with none, and their upload.
Inventory::Rotary unscaled_rotary(const Settings& settings, int64_t head_dim, bool sliding = false);
Rotary add_rotary(Builder& model, const Inventory::Rotary& rotary);

}  // namespace bitmill
