// The search for one group's scale and offset, by least squared error.
#pragma once

#include <span>

#include "quant/levels.h"

namespace bitmill {

/// weight = scale * code + offset
struct Line {
  float scale = 0;
  float offset = 0;
};

/// What a format lets a line be.
struct Freedom {
  enum class Offset { none, negative, any } offset = Offset::none;
  bool negative_scale = false;
};

/// The squared error of `weights`, each rounded to its nearest code. Their count is a multiple of `kLanes`.
float line_error(std::span<const float> weights, const Levels& codes, Line line);

/// A line of nearly the least error, before its two numbers are themselves rounded.
Line fit_line(std::span<const float> weights, const Levels& codes, Freedom freedom);

/// The factor that takes a weight less the offset to its code.
inline float inverse_of(float scale) { return scale > 1e-37F || scale < -1e-37F ? 1 / scale : 0; }

}  // namespace bitmill
