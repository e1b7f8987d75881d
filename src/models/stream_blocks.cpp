// A branch reads the streams in five ops, and writes them in one.
#include "models/stream_blocks.h"

#include "base/error.h"
#include "base/sizes.h"
#include "models/projection.h"

namespace bitmill {
namespace {

constexpr int64_t kMostStreams = 16;

/// The gates divide their inputs by the number of streams, and the result is a mean. All of that is one factor on the
/// norm's weight.
class StreamReader {
 public:
  StreamReader(Builder& model, const std::string& name, bool writes)
      : streams_(model.network().streams), rank_(model.count("hyper_connection.low_rank")) {
    const int64_t width = streams_ * model.hidden();
    norm_ = model.norm(name + "_norm", width, 1 / static_cast<float>(streams_));
    std::vector<Projection> parts{{name + "_down", rank_}};
    if (writes) {
      parts.push_back({name + "_inject", streams_});
      model.split(name + "_down_inject", parts, width);
    }
    down_ = model.linear(parts, width, /*joined=*/true);
    up_ = model.linear({{name + "_up", width}}, rank_);
  }

  /// Returns the gates for writing, before their sigmoid.
  Tensor read(Graph& g, const Tensor& x, const Tensor& mean) const {
    const Tensor low = g.activation(x.rows, round_up(down_.outputs, 4)).col_range(0, down_.outputs);
    g.scoped([&] {
      const Tensor normed = g.activation(x.rows, x.cols);
      const Tensor inner = low.col_range(0, rank_);
      g.add(NormStreams{x, normed, g[norm_], streams_});
      project_into(g, normed, down_, {low});
      g.add(Elementwise{.a = inner, .y = inner, .activation = Activation::silu});
      g.add(MixStreams{normed, projected_by(g, inner, up_), mean});
    });
    return low.col_range(rank_, low.cols - rank_);
  }

 private:
  int64_t streams_;
  int64_t rank_;
  RmsWeight norm_;
  Linear down_;
  Linear up_;
};

}  // namespace

Block begin_streams(Builder& model) {
  const int64_t streams = model.network().streams = model.count("hyper_connection.count");
  model.settings().support("hyper_connection.count", streams <= kMostStreams, fmt::format("up to {}", kMostStreams));
  return {[width = model.hidden()](Graph& g, const Tensor& x) {
    for (int64_t first = width; first < x.cols; first += width) {
      g.add(Elementwise{.a = x.col_range(0, width), .y = x.col_range(first, width)});
    }
  }};
}

Block across_streams(Builder& model, const std::string& name, const Branch& branch) {
  const auto emit = [reader = StreamReader(model, name, true), inner = branch.emit, width = model.hidden()](
                        Graph& g, const Tensor& x) {
    const Tensor mean = g.activation(x.rows, width);
    const Tensor y = g.activation(x.rows, width);
    const Tensor gates = reader.read(g, x, mean);
    inner(g, mean, {y});
    g.add(WriteStreams{.x = y, .gates = gates, .y = x, .scale = 2, .accumulate = true});
  };
  return {emit, branch.reach};
}

Block end_streams(Builder& model, const std::string& name) {
  return {[reader = StreamReader(model, name, false), width = model.hidden()](Graph& g, const Tensor& x) {
    reader.read(g, x, x.col_range(0, width));
  }};
}

}  // namespace bitmill
