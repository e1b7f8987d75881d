#include "models/draft_head.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/error.h"
#include "models/builder.h"
#include "models/dflash_head.h"
#include "models/eagle_head.h"
#include "models/graph.h"
#include "models/mtp_head.h"

namespace bitmill {
namespace {

constexpr int64_t kCommonShare = 4;  // one in so many tokens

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
  step.window_batch = step.batch;
  step.batch_invariant = false;  // no token depends on a guess
  Graph g(layer.weights, step, scratch);
  std::ranges::move(layer_ops(g, model, pass, features), std::back_inserter(ops));
  if (pass == Pass::write) return g.scratch_bytes();

  Graph output(output_weights(model, logits), std::move(step), scratch);
  emit_logits(output, model, features, logits);
  std::ranges::move(output.take_ops(), std::back_inserter(ops));
  return std::max(g.scratch_bytes(), output.scratch_bytes());
}

void DraftHead::share_output(const Network& model) {
  const WeightPart& output = model.weights.recipe(model.head).parts[0];
  common_tokens = std::min(round_up<int64_t>(model.vocab / kCommonShare + 1, 32), model.vocab);
  common_output.add("the draft head's output", -1, {.parts = {output.rows(0, common_tokens)}});
}

const WeightStore& DraftHead::output_weights(const Network& model, const Tensor& logits) const {
  return logits.cols == model.vocab ? model.weights : common_output;
}

void DraftHead::emit_logits(Graph& graph, const Network& model, const Tensor& features, const Tensor& logits) const {
  graph.add(Matmul{.x = features, .w = graph[logits.cols == model.vocab ? model.head : WeightId{}], .y = logits});
}

std::vector<Op> ChainHead::layer_ops(Graph& graph, const Network& model, Pass pass, const Tensor& features) const {
  const Tensor both = graph.activation(features.rows, 2 * model.hidden);
  const Tensor token = both.col_range(0, model.hidden);
  graph.add(
      Embed{model.weights[model.embedding], graph.step().ids, token, model.embedding_scale, graph.step().earlier});
  graph.add(Norm{.x = token, .y = token, .weight = graph[token_norm.weight], .eps = token_norm.eps});
  const Tensor normalised = both.col_range(model.hidden, model.hidden);
  graph.add(Norm{.x = features, .y = normalised, .weight = graph[feature_norm.weight], .eps = feature_norm.eps});
  emit_layer(graph, both, features);
  std::vector<Op> ops = graph.take_ops();
  keep_only(pass, ops);
  return ops;
}

bool is_draft_head(const Checkpoint& checkpoint) {
  return is_dflash_head(checkpoint) || is_eagle_head(checkpoint) || is_mtp_head(checkpoint);
}

std::shared_ptr<DraftHead> read_draft_head(const Checkpoint& checkpoint, const Network& model, const Checkpoint& models,
                                           const NetworkOptions& options) {
  model.require(Output::logits);
  const auto read = is_dflash_head(checkpoint)  ? read_dflash_head
                    : is_eagle_head(checkpoint) ? read_eagle_head
                                                : read_mtp_head;
  return read(checkpoint, model, models, options);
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

void check_head_sizes(const Builder& head, int64_t vocab, const Network& model) {
  if (head.hidden() != model.hidden) {
    refuse_draft_head(head.checkpoint(),
                      fmt::format("its hidden size is {}, and the model's is {}", head.hidden(), model.hidden));
  }
  if (vocab != model.vocab) {
    refuse_draft_head(head.checkpoint(), fmt::format("it is for {} tokens, and the model has {}", vocab, model.vocab));
  }
}

std::vector<size_t> taps_of(const Checkpoint& head, std::span<const int64_t> tapped, const Network& model,
                            int64_t layers) {
  if (std::ssize(model.blocks) != 2 * layers || model.streams > 1 || model.host_inputs.width > 0) {
    fail(ErrorKind::unsupported, "the draft {} needs a model whose layers are plain, as Llama's and Qwen's are",
         head.path().string());
  }
  std::vector<size_t> taps;
  for (const int64_t layer : tapped) {
    if (layer < 0 || layer >= layers) {
      refuse_draft_head(head, fmt::format("it reads the input of layer {}, and the model has {}", layer, layers));
    }
    taps.push_back(2 * layer);
  }
  return taps;
}

}  // namespace bitmill
