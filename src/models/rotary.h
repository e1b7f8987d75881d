// Rotary position embeddings: from a model's settings to the frequency of each pair.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "models/builder.h"

namespace bitmill {

struct Rotary {
  VectorId frequencies;
  bool adjacent = false;
  float magnitude = 1;
  VectorId axes;  // see `add_rotary_axes`
};

/// Some families have settings of their own for `sliding` layers. YaRN also extends the network's context.
Rotary read_rotary(Builder& model, int64_t head_dim, bool sliding = false);

/// Its two halves, for a family with a kind of scaling of its own: the frequencies with none, and their upload.
Inventory::Rotary unscaled_rotary(const Settings& settings, int64_t head_dim, bool sliding = false);
Rotary add_rotary(Builder& model, const Inventory::Rotary& rotary);

/// For positions with several axes: the one that turns each pair, as `Attention::rotary_axes` takes them.
VectorId add_rotary_axes(WeightStore& weights, std::span<const int32_t> axes);
/// Qwen's: the pairs are dealt out to time, row and column in turn, as long as their sections last.
void read_rotary_sections(Builder& model, Rotary& rotary, std::vector<int32_t> usual_sections);

}  // namespace bitmill
