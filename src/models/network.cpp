// The order of a step: embedding, blocks, head.
#include "models/network.h"

#include <algorithm>

#include "base/error.h"
#include "models/draft_head.h"
#include "models/graph.h"

namespace bitmill {
namespace {

Tensor logit_rows_of(Graph& graph, const Tensor& all) {
  const Tensor& ids = graph.step().logit_rows;
  if (ids.cols == all.rows) return all;
  const Tensor kept = graph.activation(ids.cols, all.cols);
  graph.add(GatherRows{.x = all, .ids = ids, .y = kept});
  return kept;
}

}  // namespace

int64_t Network::window() const {
  return caches.empty() ? 0 : std::ranges::max(caches, {}, &CacheShape::window).window;
}

void Network::check_context(int64_t tokens) const {
  if (context_is_limit && (tokens < 0 || tokens > context)) {
    fail(ErrorKind::invalid_argument, "a context of {} tokens is not possible: the model has {} learned positions",
         tokens, context);
  }
}

void Network::require(Output wanted) const {
  if (output == wanted) return;
  if (output == Output::speech) fail(ErrorKind::unsupported, "the model can only transcribe speech");
  if (wanted == Output::speech) fail(ErrorKind::unsupported, "the model cannot transcribe: only Whisper can");
  if (wanted == Output::score) fail(ErrorKind::unsupported, "the model cannot rerank: only a cross-encoder can");
  fail(ErrorKind::unsupported, "{}",
       output == Output::score    ? "the model is a reranker or classifier, which can neither embed nor write text"
       : output == Output::logits ? "the model generates text; only an encoder, such as BERT, can embed"
                                  : "the model is an encoder, which can only embed");
}

Tensor Network::emit(Graph& graph, Tensor* stream) const {
  const Step& step = graph.step();
  graph.before_matmul = before_matmul;
  Tensor x = graph.activation(step.ids.cols, streams * hidden);
  const std::span<const size_t> taps = stream != nullptr ? std::span(draft_head->taps) : std::span<size_t>();
  if (stream != nullptr) *stream = taps.empty() ? x : graph.activation(x.rows, std::ssize(taps) * hidden);
  const auto run = [&](const Block& block) {
    for (int64_t i = 0; i < std::ssize(taps); ++i) {
      if (&block == &blocks[taps[i]])
        graph.add(Elementwise{.a = x.col_range(0, hidden), .y = stream->col_range(i * hidden, hidden)});
    }
    graph.scoped([&] { block.emit(graph, x); });
  };
  const Tensor inputs = step.inputs.col_range(0, hidden);
  const Tensor tokens = inputs ? inputs.row_range(inputs.rows - x.rows, x.rows) : x.col_range(0, hidden);
  graph.add(Embed{graph[embedding], step.ids, tokens, embedding_scale, step.earlier});
  if (inputs) graph.add(GatherRows{.x = inputs, .ids = step.input_rows, .y = x.col_range(0, hidden)});
  if (layer_inputs) graph.layer_inputs() = layer_inputs(graph, x);

  // After the last attention, only the rows that need logits matter: a prompt skips the last MLP as well as the head.
  // A step with no such rows has only the caches to fill.
  const int64_t rows = step.logit_rows.cols;
  const Reach needed = stream != nullptr ? Reach::own_row : rows == 0 ? Reach::writes_cache : Reach::reads_cache;
  const auto tail =
      std::find_if(blocks.rbegin(), blocks.rend(), [&](const Block& b) { return b.reach >= needed; }).base();
  std::for_each(blocks.begin(), tail, run);
  if (rows == 0) return {};
  x = logit_rows_of(graph, x);
  if (layer_inputs) graph.layer_inputs() = logit_rows_of(graph, graph.layer_inputs());
  std::for_each(tail, blocks.end(), run);
  x = x.col_range(0, hidden);
  if (output == Output::hidden || output == Output::embedding) {
    if (head_norm.weight) graph.add(Norm{.x = x, .y = x, .weight = graph[head_norm.weight], .eps = head_norm.eps});
    return x;
  }

  const Tensor logits = graph.activation(rows, output_width());
  graph.add(Matmul{.x = x, .w = graph[head], .y = logits, .norm = graph[head_norm], .bias = graph[head_bias]});
  if (logit_cap > 0) {
    graph.add(Elementwise{
        .a = logits, .y = logits, .activation = Activation::tanh, .scale = logit_cap, .input_scale = 1 / logit_cap});
  }
  return logits;
}

}  // namespace bitmill
