#include "models/draft_head.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/error.h"
#include "models/graph.h"

namespace bitmill {
namespace {

/// Cuts down the ops of a whole pass.
void keep_only(DraftHead::Pass pass, std::vector<Op>& ops) {
  auto last = ops.end();
  for (auto op = ops.begin(); op != ops.end(); ++op) {
    auto* attention = std::get_if<Attention>(&*op);
    if (attention == nullptr) continue;
    if (pass == DraftHead::Pass::read) attention->k = attention->v = {};
    last = op;
  }
  if (pass != DraftHead::Pass::write) return;
  invariant(last != ops.end(), "a draft head attends");
  auto& attention = std::get<Attention>(*last);
  attention.q = attention.q_rotary = attention.y = {};
  ops.erase(last + 1, ops.end());
}

}  // namespace

int64_t DraftHead::emit(const Network& model, Step step, Pass pass, const Tensor& features, const Tensor& logits,
                        std::byte* scratch, std::vector<Op>& ops) const {
  step.caches = step.caches.last(layer.caches.size());
  step.batch_invariant = false;  // no token depends on a guess
  Graph g(layer.weights, step, scratch);
  const Tensor both = g.activation(features.rows, 2 * model.hidden);
  const Tensor token = both.col_range(0, model.hidden);
  g.add(Embed{model.weights[model.embedding], step.ids, token, model.embedding_scale, step.earlier});
  g.add(Norm{.x = token, .y = token, .weight = g[token_norm.weight], .eps = token_norm.eps});
  const Tensor normalised = both.col_range(model.hidden, model.hidden);
  g.add(Norm{.x = features, .y = normalised, .weight = g[feature_norm.weight], .eps = feature_norm.eps});
  emit_layer(g, both, features);
  std::vector<Op> own = g.take_ops();
  keep_only(pass, own);
  std::ranges::move(own, std::back_inserter(ops));
  if (pass == Pass::write) return g.scratch_bytes();

  Graph output(output_weights(model, logits), std::move(step), scratch);
  emit_logits(output, model, features, logits);
  std::ranges::move(output.take_ops(), std::back_inserter(ops));
  return std::max(g.scratch_bytes(), output.scratch_bytes());
}

void attach_draft_head(Network& model, std::shared_ptr<DraftHead> head) {
  model.caches.insert(model.caches.end(), head->layer.caches.begin(), head->layer.caches.end());
  model.draft_head = std::move(head);
}

void detach_draft_head(Network& model) {
  model.caches.resize(model.caches.size() - model.draft_head->layer.caches.size());
  model.draft_head.reset();
}

void refuse_draft_head(const Checkpoint& head, const std::string& cause) {
  fail(ErrorKind::invalid_argument, "the draft head {} is for another model: {}", head.path().string(), cause);
}

}  // namespace bitmill
