// Packs sequences into steps, and pools their rows.
#include "engine/encoder.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "base/sizes.h"
#include "models/graph.h"

namespace bitmill {
namespace {

constexpr int64_t kMaxSequences = 512;
/// An encoder's matrices are small, and no decoding request waits for its step, so a GPU takes several prompts' worth.
constexpr int64_t kGpuStepFactor = 4;

int64_t usual_rows(const Device& device) {
  return device.preferred_step_rows() * (device.is_asynchronous() ? kGpuStepFactor : 1);
}

int64_t cache_pages(int64_t context, int64_t rows) {
  return ceil_div(std::max(context, rows), kPageTokens) + std::min(kMaxSequences, rows / 8);
}

int64_t choose_context(const Network& network, int64_t asked) {
  network.check_context(asked);
  return asked > 0 ? asked : network.context;
}

/// `rows` is [any, width].
void append_mean(std::span<const float> rows, int64_t width, std::vector<float>& means) {
  constexpr int64_t kRun = 8;  // a fixed length, which the compiler turns into vectors
  const int64_t count = std::ssize(rows) / width;
  std::vector<double> sums(width);
  for (const float* row = rows.data(); row != rows.data() + rows.size(); row += width) {
    int64_t i = 0;
    for (; i + kRun <= width; i += kRun) {
      for (int64_t j = 0; j < kRun; ++j) sums[i + j] += row[i + j];
    }
    for (; i < width; ++i) sums[i] += row[i];
  }
  for (const double sum : sums) means.push_back(static_cast<float>(sum / static_cast<double>(count)));
}

/// Returns the last layer's result.
Tensor emit_dense_layers(Graph& graph, const Pooling& pooling, Tensor x) {
  for (const Pooling::Dense& layer : pooling.dense) {
    const Tensor y = graph.activation(x.rows, layer.outputs);
    graph.add(Matmul{.x = x, .w = graph[layer.weight], .y = y, .bias = graph[layer.bias]});
    if (layer.tanh) graph.add(Elementwise{.a = y, .y = y, .activation = Activation::tanh});
    x = y;
  }
  return x;
}

}  // namespace

// Every row attends to its whole sequence, so a step must hold the longest one.
Encoder::Encoder(Device& device, const Network& network, int64_t context, KvType kv_type, bool deterministic)
    : device_(&device),
      network_(&network),
      deterministic_(deterministic),
      context_(choose_context(network, context)),
      usual_rows_(usual_rows(device)),
      limits_{std::max(context_, usual_rows_), kMaxSequences, ceil_div(context_, kPageTokens), kMaxSequences},
      pages_(cache_pages(context_, usual_rows_)),
      pool_(device, network, kv_type, {.pages = std::ssize(pages_)}),
      executor_(device, network, pool_, limits_, deterministic) {
  std::iota(pages_.begin(), pages_.end(), 0);
  if (!network.pooling || network.pooling->dense.empty()) return;
  int64_t columns = network.hidden;
  for (const Pooling::Dense& layer : network.pooling->dense) columns += layer.outputs;
  projected_ = device.allocate(kMaxSequences * columns * size_of(DType::f32));
}

int64_t Encoder::least_memory(const Device& device, const Network& network, int64_t context, KvType kv_type) {
  const int64_t rows = usual_rows(device);
  const PoolSize size{.pages = cache_pages(context, rows)};
  const std::vector<int64_t> caches = KvPool::bytes(device, network, kv_type, size);
  const int64_t scratch = Executor::scratch_bytes(network, {rows, 1, ceil_div(context, kPageTokens), 1});
  return std::reduce(caches.begin(), caches.end()) + 3 * scratch;
}

void Encoder::check(std::span<const int32_t> tokens, size_t index) const {
  if (tokens.empty() || std::ssize(tokens) > context_) {
    fail(ErrorKind::invalid_argument,
         "text {} has {} tokens, but the model takes 1 to {}; shorten it, or ask to truncate", index + 1, tokens.size(),
         context_);
  }
  for (const int32_t id : tokens) {
    if (id >= 0 && id < network_->vocab) continue;
    fail(ErrorKind::bad_file, "the tokenizer gives the id {}, but the model has {} ids", id, network_->vocab);
  }
}

std::vector<Segment> Encoder::take_step(std::span<const EncoderInput> inputs) const {
  const Pooling::Kind kind = network_->pooling ? network_->pooling->kind : Pooling::Kind::mean;
  std::vector<Segment> segments;
  std::span<const int32_t> free = pages_;
  int64_t rows = 0;
  for (const auto& [tokens, second_text] : inputs.first(std::min<size_t>(inputs.size(), kMaxSequences))) {
    rows += std::ssize(tokens);
    const int64_t pages = ceil_div(std::ssize(tokens), kPageTokens);
    if (!segments.empty() && (rows > usual_rows_ || pages > std::ssize(free))) break;
    segments.push_back({.tokens = tokens,
                        .pages = free.first(pages),
                        .logit_rows = kind == Pooling::Kind::mean ? std::ssize(tokens) : 1,
                        .logits_first = kind == Pooling::Kind::first_token,
                        .second_text = second_text});
    free = free.subspan(pages);
  }
  return segments;
}

void Encoder::project(std::vector<float>& pooled, int64_t rows) {
  Graph graph(network_->weights, {.batch_invariant = deterministic_}, projected_.get());
  const Tensor x = graph.activation(rows, network_->hidden);
  const Tensor y = emit_dense_layers(graph, *network_->pooling, x);
  device_->upload(x.data, pooled.data(), std::ssize(pooled) * size_of(DType::f32));
  device_->run(graph.take_ops(), {});
  pooled.resize(y.rows * y.cols);
  device_->download(pooled.data(), y.data, std::ssize(pooled) * size_of(DType::f32));
  if (!std::ranges::all_of(pooled, [](float value) { return std::isfinite(value); })) fail_not_finite();
}

std::vector<std::vector<float>> Encoder::embed(std::span<const EncoderInput> inputs, int64_t dimensions) {
  for (size_t i = 0; i < inputs.size(); ++i) check(inputs[i].tokens, i);
  const int64_t width = network_->output_width();
  std::vector<std::vector<float>> vectors;
  std::vector<float> states;
  while (vectors.size() < inputs.size()) {
    const std::vector<Segment> segments = take_step(inputs.subspan(vectors.size()));
    executor_.compute_logits(segments, states);
    std::vector<float> pooled;
    std::span<const float> rest = states;
    for (const Segment& segment : segments) {
      append_mean(rest.first(segment.logit_rows * width), width, pooled);
      rest = rest.subspan(segment.logit_rows * width);
    }
    if (projected_) project(pooled, std::ssize(segments));
    const int64_t size = std::ssize(pooled) / std::ssize(segments);
    for (auto first = pooled.begin(); first != pooled.end(); first += size) {
      vectors.emplace_back(first, first + size);
      if (network_->pooling) network_->pooling->finish(vectors.back(), dimensions);
    }
  }
  return vectors;
}

}  // namespace bitmill
