// LayerNorm is an op of its own: a matmul can fuse only RMSNorm.
#include "models/layer_norm_blocks.h"

#include <nlohmann/json.hpp>

namespace bitmill {

LayerNorm::LayerNorm(Builder& model, const std::string& name)
    : weight_(model.vector(name + ".weight", model.hidden())),
      bias_(model.vector(name + ".bias", model.hidden())),
      eps_(static_cast<float>(model.real("attention.layer_norm_epsilon"))) {}

void LayerNorm::emit(Graph& graph, const Tensor& x, const Tensor& y) const {
  graph.add(Norm{.x = x, .y = y, .weight = graph[weight_], .bias = graph[bias_], .eps = eps_, .centered = true});
}

Block LayerNorm::in_place() const {
  return {[norm = *this](Graph& g, const Tensor& x) { norm.emit(g, x, x); }};
}

Block LayerNorm::before(const Branch& branch) const {
  const auto both = [norm = *this, inner = branch.emit](Graph& g, const Tensor& x) {
    const Tensor normalized = g.activation(x.rows, x.cols);
    norm.emit(g, x, normalized);
    inner(g, normalized, {x, true});
  };
  return {both, branch.reach};
}

Block learned_positions(Builder& model) {
  model.network().context_is_limit = true;
  const WeightId rows = model.linear({{"position_embd", model.network().context}}, model.hidden()).weight;
  return {[=](Graph& g, const Tensor& x) {
    const Tensor positions = g.activation(x.rows, x.cols);
    g.add(Embed{.table = g[rows], .ids = g.step().batch.positions, .y = positions});
    g.add(Elementwise{.a = x, .c = positions, .y = x});
  }};
}

std::vector<std::string> read_labels(const Checkpoint& checkpoint, int64_t count) {
  std::vector<std::string> labels;
  reading_json("id2label of config.json", [&] {
    const Json named = checkpoint.config().value("id2label", Json());
    for (int64_t i = 0; i < count; ++i) {
      const std::string id = std::to_string(i);
      labels.push_back(named.contains(id) ? named[id].get<std::string>() : "LABEL_" + id);
    }
  });
  return labels;
}

Branch plain_mlp(const Linear& up, Activation activation, const Linear& down) {
  return {[=](Graph& g, const Tensor& x, const Destination& out) {
    const Tensor inner = g.activation(x.rows, up.outputs);
    g.add(Matmul{.x = x, .w = g[up.weight], .y = inner, .bias = g[up.bias], .activation = activation});
    g.add(Matmul{.x = inner, .w = g[down.weight], .y = out.y, .bias = g[down.bias], .accumulate = out.accumulate});
  }};
}

}  // namespace bitmill
