// A `Linear` as an op, with an optional norm on its input.
#pragma once

#include "models/blocks.h"

namespace bitmill {

inline void project_into(Graph& g, const Tensor& x, const Linear& linear, const Destination& out,
                         const RmsWeight& norm = {}) {
  g.add(Matmul{.x = x,
               .w = g[linear.weight],
               .y = out.y,
               .norm = g[norm],
               .bias = g[linear.bias],
               .accumulate = out.accumulate});
}

/// Into a new activation.
inline Tensor projected_by(Graph& g, const Tensor& x, const Linear& linear, const RmsWeight& norm = {}) {
  const Tensor y = g.activation(x.rows, linear.outputs);
  project_into(g, x, linear, {y}, norm);
  return y;
}

}  // namespace bitmill
