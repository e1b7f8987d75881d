// How the embeddings of n-grams join the residual streams.
#include <memory>

#include "models/conv_filter.h"
#include "models/ngram_table.h"
#include "models/projection.h"
#include "models/stream_blocks.h"

namespace bitmill {

Block ngram_embedding(Builder& model) {
  Network& network = model.network();
  const auto table = std::make_shared<const NgramTable>(model);
  network.tokens_only = true;
  network.host_inputs = {table->width(), table->order() - 1,
                         [table](std::span<const int32_t> tokens, std::span<float> out) { table->embed(tokens, out); }};

  const int64_t streams = network.streams;
  const int64_t width = streams * model.hidden();
  const Linear input = model.linear({{"ple_key", width}, {"ple_value", model.hidden()}}, table->width());
  const RmsWeight key_norm = model.norm("ple_norm_key", width);
  const RmsWeight query_norm = model.norm("ple_norm_query", width);
  const RmsWeight conv_norm = model.norm("ple_norm_conv", width);
  const ConvFilter filter(model, "ple_conv1d", width, "ple.conv_kernel", table->order());

  const auto emit = [=](Graph& g, const Tensor& x) {
    const Tensor projected = projected_by(g, g.step().host_inputs, input);
    const Tensor keys = projected.col_range(0, width);
    const Tensor spare = g.activation(x.rows, width);
    const Tensor gated = g.activation(x.rows, width);
    const Tensor gates = g.activation(x.rows, streams);
    g.add(NormStreams{keys, keys, g[key_norm], streams});
    g.add(NormStreams{x, spare, g[query_norm], streams});
    g.add(MatchStreams{keys, spare, gates});
    g.add(WriteStreams{projected.col_range(width, projected.cols - width), gates, gated});
    g.add(Elementwise{.a = gated, .c = x, .y = x});
    g.add(NormStreams{gated, gated, g[conv_norm], streams});
    filter.emit(g, {.x = gated, .y = spare, .activation = Activation::silu});
    g.add(Elementwise{.a = spare, .c = x, .y = x});
  };
  return {emit, Reach::writes_cache};
}

}  // namespace bitmill
