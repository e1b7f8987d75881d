// A model as the engine sees it: weights, the shapes of its caches, and the ops of a step.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "models/graph.h"
#include "models/inventory.h"
#include "models/pooling.h"

namespace bitmill {

/// What a block touches beside its rows. One that keeps to them can run on any subset of a step.
enum class Reach { own_row, reads_cache, writes_cache };

/// Updates the residual stream `x`, f32 [rows, hidden].
struct Block {
  std::function<void(Graph& graph, const Tensor& x)> emit;
  Reach reach = Reach::own_row;
};

/// One entry of `Step::caches`.
struct CacheShape {
  int64_t heads = 0;
  int64_t head_dim = 0;
  int64_t window = 0;  // if not 0, no layer reads further back

  bool operator==(const CacheShape&) const = default;
};

struct Network {
  int64_t vocab = 0;
  int64_t hidden = 0;
  int64_t context = 0;            // as trained
  bool context_is_limit = false;  // positions are rows of a table
  std::vector<CacheShape> caches;
  std::vector<int64_t> states;  // for each recurrent layer, the floats that a sequence keeps
  WeightStore weights;
  Inventory inventory;

  WeightId embedding;
  float embedding_scale = 1;
  /// Optional: from the embedded tokens to `Graph::layer_inputs`.
  std::function<Tensor(Graph& graph, const Tensor& x)> layer_inputs;
  std::vector<Block> blocks;
  RmsWeight head_norm;
  WeightId head;
  VectorId head_bias;
  float logit_cap = 0;             // if not 0, a logit l becomes cap * tanh(l / cap)
  std::optional<Pooling> pooling;  // set for an encoder, which has no head

  /// The widest window of any cache, or 0.
  [[nodiscard]] int64_t window() const;
  /// Throws if the model cannot run with this context. 0 stands for its own.
  void check_context(int64_t tokens) const;

  /// Returns the logits, f32 [L, vocab], or an encoder's rows, [L, hidden]; nothing if L is 0.
  Tensor emit(Graph& graph) const;
};

/// Finds the checkpoint's family and checks every setting and shape, without reading the matrices. The weights are
/// then ready to be loaded. `quantize` may be null.
Network describe_network(const Checkpoint& checkpoint, const Format* quantize);

}  // namespace bitmill
