// The order of a step: embedding, blocks, head.
#include "models/network.h"

#include <algorithm>

namespace bitmill {

Tensor Network::emit(Graph& graph) const {
  const Step& step = graph.step();
  Tensor x = graph.activation(step.ids.cols, hidden);
  const auto run = [&](const Block& block) { graph.scoped([&] { block.emit(graph, x); }); };
  graph.add(Embed{.table = graph[embedding], .ids = step.ids, .y = x, .earlier = step.earlier});

  // After the last attention, only the rows that need logits matter: a prompt skips the last MLP as well as the head.
  const auto tail = std::find_if(blocks.rbegin(), blocks.rend(), [](const Block& b) { return b.mixes_rows; }).base();
  std::for_each(blocks.begin(), tail, run);
  const int64_t rows = step.logit_rows.cols;
  if (rows == 0) return {};
  if (rows < x.rows) {
    const Tensor kept = graph.activation(rows, hidden);
    graph.add(GatherRows{.x = x, .ids = step.logit_rows, .y = kept});
    x = kept;
  }
  std::for_each(tail, blocks.end(), run);

  const Tensor logits = graph.activation(rows, vocab);
  graph.add(Matmul{.x = x, .w = graph[head], .y = logits, .norm = graph[head_norm], .bias = graph[head_bias]});
  return logits;
}

}  // namespace bitmill
