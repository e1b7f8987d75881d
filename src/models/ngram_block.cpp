// How the embeddings of n-grams join the residual streams.
#include <memory>

#include "base/error.h"
#include "models/ngram_table.h"
#include "models/stream_blocks.h"

namespace bitmill {
namespace {

/// The filter's taps lie `step` tokens apart. With zeros between them it is a plain one, as [tap][channel].
std::vector<float> read_dilated_filter(Builder& model, int64_t channels, int64_t step) {
  const int64_t taps = model.count("ple.conv_kernel");
  if (taps < 2 || (taps - 1) * step >= kMaxConvTaps || channels % 4 != 0) {
    model.settings().refuse(
        "ple.conv_kernel",
        fmt::format("is {}; only filters over 2 to {} tokens, of channels in fours, are supported", taps, kMaxConvTaps),
        ErrorKind::unsupported);
  }
  const std::vector<float> stored = model.floats("ple_conv1d.weight", {channels, taps});
  std::vector<float> filter(((taps - 1) * step + 1) * channels);
  for (int64_t i = 0; i < channels * taps; ++i) filter[i % taps * step * channels + i / taps] = stored[i];
  return filter;
}

}  // namespace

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
  const VectorId filter = network.weights.add(read_dilated_filter(model, width, table->order()));
  const size_t state = network.states.size();
  network.states.push_back(filter.size - width);

  const auto emit = [=](Graph& g, const Tensor& x) {
    const Tensor projected = g.activation(x.rows, input.outputs);
    const Tensor keys = projected.col_range(0, width);
    const Tensor spare = g.activation(x.rows, width);
    const Tensor gated = g.activation(x.rows, width);
    const Tensor gates = g.activation(x.rows, streams);
    g.add(Matmul{.x = g.step().host_inputs, .w = g[input.weight], .y = projected, .bias = g[input.bias]});
    g.add(NormStreams{keys, keys, g[key_norm], streams});
    g.add(NormStreams{x, spare, g[query_norm], streams});
    g.add(MatchStreams{keys, spare, gates});
    g.add(WriteStreams{projected.col_range(width, projected.cols - width), gates, gated});
    g.add(Elementwise{.a = gated, .c = x, .y = x});
    g.add(NormStreams{gated, gated, g[conv_norm], streams});
    g.add(ShortConv{.x = gated,
                    .y = spare,
                    .filter = in_rows_of(g[filter], width),
                    .activation = Activation::silu,
                    .states = g.step().states[state],
                    .batch = g.step().batch});
    g.add(Elementwise{.a = spare, .c = x, .y = x});
  };
  return {emit, Reach::writes_cache};
}

}  // namespace bitmill
