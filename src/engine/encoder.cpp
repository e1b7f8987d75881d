// Packs sequences into steps, and pools their rows.
#include "engine/encoder.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "base/sizes.h"

namespace bitmill {
namespace {

constexpr int64_t kMaxSequences = 128;

int64_t choose_context(const Network& network, int64_t asked) {
  network.check_context(asked);
  return asked > 0 ? asked : network.context;
}

}  // namespace

// Every row attends to its whole sequence, so a step must hold the longest one.
Encoder::Encoder(Device& device, const Network& network, int64_t context, KvType kv_type, bool deterministic)
    : network_(&network),
      context_(choose_context(network, context)),
      limits_{std::max(context_, device.preferred_step_rows()), kMaxSequences, ceil_div(context_, kPageTokens),
              kMaxSequences},
      pages_(ceil_div(limits_.rows, kPageTokens) + kMaxSequences),
      pool_(device, network, kv_type, {.pages = std::ssize(pages_)}),
      executor_(device, network, pool_, limits_, deterministic) {
  std::iota(pages_.begin(), pages_.end(), 0);
}

void Encoder::check(std::span<const int32_t> tokens, size_t index) const {
  if (tokens.empty() || std::ssize(tokens) > context_) {
    fail(ErrorKind::invalid_argument, "text {} has {} tokens, but the model takes 1 to {}", index + 1, tokens.size(),
         context_);
  }
  for (const int32_t id : tokens) {
    if (id >= 0 && id < network_->vocab) continue;
    fail(ErrorKind::bad_file, "the tokenizer gives the id {}, but the model has {} ids", id, network_->vocab);
  }
}

std::vector<Segment> Encoder::take_step(std::span<const std::vector<int32_t>> sequences) const {
  std::vector<Segment> segments;
  std::span<const int32_t> free = pages_;
  int64_t rows = 0;
  for (const std::vector<int32_t>& tokens : sequences) {
    rows += std::ssize(tokens);
    if (rows > limits_.rows || std::ssize(segments) == limits_.sequences) break;
    const int64_t pages = ceil_div(std::ssize(tokens), kPageTokens);
    segments.push_back({.tokens = tokens, .pages = free.first(pages), .logit_rows = std::ssize(tokens)});
    free = free.subspan(pages);
  }
  return segments;
}

std::vector<std::vector<float>> Encoder::embed(std::span<const std::vector<int32_t>> sequences, Output wanted) {
  network_->require(wanted);
  for (size_t i = 0; i < sequences.size(); ++i) check(sequences[i], i);
  const Pooling pooling = network_->pooling.value_or(Pooling{});
  std::vector<std::vector<float>> vectors;
  std::vector<float> states;
  while (vectors.size() < sequences.size()) {
    const std::vector<Segment> segments = take_step(sequences.subspan(vectors.size()));
    executor_.compute_logits(segments, states);
    std::span<const float> rest = states;
    for (const Segment& segment : segments) {
      const int64_t size = segment.logit_rows * network_->output_width();
      vectors.push_back(pooling.apply(rest.first(size), network_->output_width()));
      rest = rest.subspan(size);
    }
  }
  return vectors;
}

}  // namespace bitmill
