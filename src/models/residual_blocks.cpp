// How branches join the residual stream, and how the stream ends.
#include "models/blocks.h"

namespace bitmill {

Block residual(const Branch& branch) {
  return {[emit = branch.emit](Graph& g, const Tensor& x) { emit(g, x, {x, true}); }, branch.reach};
}

PostNorm::PostNorm(Builder& model, const std::string& name, float keep, std::optional<float> eps)
    : norm_(model.norm(name, model.hidden(), keep)), keep_(keep) {
  norm_.eps = eps.value_or(norm_.eps);
}

void PostNorm::join(Graph& graph, const Tensor& x, const Tensor& y, const Tensor& more) const {
  graph.add(Norm{.x = y, .y = y, .weight = graph[norm_.weight], .eps = norm_.eps, .addend = more});
  graph.add(Elementwise{.a = x, .c = y, .y = x, .scale = keep_});
}

Block PostNorm::after(const Branch& branch) const {
  const auto emit = [post = *this, inner = branch.emit](Graph& g, const Tensor& x) {
    const Tensor y = g.activation(x.rows, x.cols);
    inner(g, x, {y});
    post.join(g, x, y);
  };
  return {emit, branch.reach};
}

void read_pooled_head(Builder& model) {
  model.network().head_norm = model.norm("output_norm", model.hidden());
  read_pooling(model);
}

void read_head(Builder& model) {
  model.network().head_norm = model.norm("output_norm", model.hidden());
  model.read_output();
}

}  // namespace bitmill
