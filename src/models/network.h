// A model as the engine sees it: weights, the shapes of its caches, and the ops of a step.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "models/graph.h"

namespace bitmill {

/// Adds its result to the residual stream `x`, f32 [rows, hidden].
struct Block {
  std::function<void(Graph& graph, const Tensor& x)> emit;
  bool mixes_rows = false;  // if not, it can run on any subset of a step's rows
};

/// One entry of `Step::caches`.
struct CacheShape {
  int64_t heads = 0;
  int64_t head_dim = 0;
};

struct Network {
  int64_t vocab = 0;
  int64_t hidden = 0;
  int64_t context = 0;  // as trained
  std::vector<CacheShape> caches;
  WeightStore weights;

  WeightId embedding;
  std::vector<Block> blocks;
  RmsWeight head_norm;
  WeightId head;
  VectorId head_bias;

  /// Returns the logits, f32 [L, vocab], or nothing if L is 0.
  Tensor emit(Graph& graph) const;
};

/// Finds the checkpoint's family and checks every setting and shape, without reading the matrices. The weights are
/// then ready to be loaded. `quantize` may be null.
Network describe_network(const Checkpoint& checkpoint, const Format* quantize);

}  // namespace bitmill
