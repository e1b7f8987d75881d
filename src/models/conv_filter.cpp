#include "models/conv_filter.h"

#include "base/error.h"

namespace bitmill {

// With zeros between its taps, a dilated filter is a plain one.
ConvFilter::ConvFilter(Builder& model, const std::string& name, int64_t channels, std::string_view taps_key,
                       int64_t step) {
  const int64_t taps = model.count(taps_key);
  const int64_t kept = (taps - 1) * step;
  model.settings().support(taps_key, taps >= 2 && kept < kMaxConvTaps,
                           fmt::format("filters over 2 to {} tokens", kMaxConvTaps));
  model.settings().support("embedding_length", channels % 4 == 0, "multiples of 4");
  const std::vector<float> by_channel = model.floats(name + ".weight", {channels, taps});
  std::vector<float> by_tap((kept + 1) * channels);
  for (int64_t i = 0; i < channels * taps; ++i) by_tap[i % taps * step * channels + i / taps] = by_channel[i];
  filter_ = model.network().weights.add(by_tap);
  bias_ = model.bias({{name, channels}});
  state_ = model.network().states.size();
  model.network().states.push_back(kept * channels);
}

Tensor ConvFilter::emit(Graph& g, ShortConv op) const {
  if (!op.y) op.y = g.activation(op.x.rows, op.x.cols);
  op.filter = in_rows_of(g[filter_], op.x.cols);
  op.bias = g[bias_];
  op.states = g.step().states[state_];
  op.batch = g.step().batch;
  g.add(op);
  return op.y;
}

}  // namespace bitmill
