// A tiny network of each kind on a watched device, and helpers that run requests.
#pragma once

#include <map>
#include <numeric>
#include <random>

#include "engine/engine.h"
#include "engine/random_llama.h"
#include "engine/watched_device.h"
#include "models/graph.h"
#include "models/mtp_head.h"

namespace bitmill {

using Tokens = std::vector<int32_t>;

inline Tokens prompt_of(int64_t length, uint32_t seed) {
  std::mt19937 random(seed);
  Tokens tokens(length);
  for (int32_t& token : tokens) token = static_cast<int32_t>(random() % RandomLlama::kVocab);
  return tokens;
}

inline Tokens joined(Tokens first, const Tokens& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// The first `shared` tokens, and then `added` that differ from the start.
inline Tokens branch_of(const Tokens& tokens, int64_t shared, int64_t added) {
  Tokens branch = joined({tokens.begin(), tokens.begin() + shared}, prompt_of(added, shared));
  if (shared < std::ssize(tokens)) branch[shared] = (tokens[shared] + 1) % RandomLlama::kVocab;
  return branch;
}

struct Answer {
  Tokens tokens;
  Tokens prompt;                       // with `prompt_logprobs`
  std::vector<TokenLogprob> logprobs;  // of each token, followed by its top ones
  Finish finish = Finish::not_yet;
  int64_t cached = 0;
};
using Answers = std::map<RequestId, Answer>;

inline void step(Engine& engine, Answers& answers) {
  for (const Drawn& drawn : engine.step()) {
    Answer& answer = answers[drawn.request];
    invariant(answer.finish == Finish::not_yet, "no token follows the last");
    answer.finish = drawn.finish;
    answer.cached = drawn.cached_tokens;
    if (drawn.failed()) continue;
    (drawn.of_prompt ? answer.prompt : answer.tokens).push_back(drawn.token);
    answer.logprobs.push_back({drawn.token, drawn.logprob});
    answer.logprobs.insert(answer.logprobs.end(), drawn.top.begin(), drawn.top.end());
  }
}

inline Answers finish(Engine& engine, Answers answers = {}) {
  while (engine.busy()) step(engine, answers);
  return answers;
}

inline Answer generate(Engine& engine, const Request& request) {
  const RequestId id = engine.submit(request);
  return finish(engine)[id];
}

/// Allows a token if a hash of the whole answer so far says so, and fails on any call that the interface forbids.
class HashedConstraint final : public TokenConstraint {
 public:
  static bool allows(const Tokens& answer, int32_t token) {
    return (std::accumulate(answer.begin(), answer.end(), int64_t{token}) + std::ssize(answer)) % 3 != 0;
  }

  void fill_mask(std::span<uint32_t> mask) override {
    for (int32_t token = 0; token < std::min<int64_t>(RandomLlama::kVocab, 32 * std::ssize(mask)); ++token) {
      if (!allows(answer_, token)) mask[token / 32] ^= 1U << token % 32;
    }
  }
  void accept(int32_t token) override {
    invariant(allows(answer_, token), "only allowed tokens are accepted");
    answer_.push_back(token);
  }
  void roll_back(int64_t count) override { answer_.resize(answer_.size() - count); }

 private:
  Tokens answer_;
};

struct Architecture {
  const char* name = "dense";
  int window = 0;  // of the first layer
  bool recurrent = false;
  bool attends = true;
};
constexpr Architecture kDense;
constexpr Architecture kWindowed{"windowed", 40};
constexpr Architecture kRecurrent{"recurrent", 0, true};
constexpr Architecture kWindowedRecurrent{"windowed_recurrent", 40, true};
constexpr Architecture kOnlyRecurrent{"only_recurrent", 0, true, false};

class TestModel {
 public:
  TestModel(Device& device, const Architecture& architecture, const Format* quantize = nullptr)
      : device_(&device),
        files_(architecture.window),
        checkpoint_(files_.folder()),
        network_(describe_network(checkpoint_, {{quantize}})) {
    network_.weights.load(checkpoint_, device, {.threads = 1});
    if (!architecture.attends) {
      std::erase_if(network_.blocks, [](const Block& block) { return block.reach != Reach::own_row; });
      network_.caches.clear();
    }
    if (architecture.recurrent) add_recurrent_layer();
  }

  [[nodiscard]] const Network& network() const { return network_; }
  [[nodiscard]] Network& network() { return network_; }
  /// The tokens' own embeddings, to stand from `first` on.
  [[nodiscard]] EmbeddingSpan embeddings(int64_t first, const Tokens& tokens) const {
    EmbeddingSpan span{first};
    for (const int32_t token : tokens) std::ranges::copy(files_.embedding(token), std::back_inserter(span.values));
    return span;
  }
  [[nodiscard]] Engine engine(const EngineOptions& options) const { return {*device_, network_, options}; }

  /// It is the dense model once more, on the next token and a little of the features, so it is often right.
  void add_draft_head(float feature_weight = 0.05F) {
    constexpr int64_t kHidden = RandomLlama::kHidden;
    const RandomLlama files;
    const Checkpoint checkpoint(files.folder());
    std::vector<float> sum(2 * kHidden * kHidden);
    for (int64_t i = 0; i < kHidden; ++i) sum[i * 2 * kHidden + i] = sum[(i * 2 + 1) * kHidden + i] = 1;
    const Format* f32 = find_format("F32");
    const Matrix projection{f32, kHidden, 2 * kHidden, {reinterpret_cast<const std::byte*>(sum.data())}};

    auto head = std::make_shared<MtpHead>();
    head->layer = describe_network(checkpoint);
    WeightStore& weights = head->layer.weights;
    head->token_norm = {weights.add(std::vector(kHidden, 0.27F)), 1e-6F};
    head->feature_norm = {weights.add(std::vector(kHidden, feature_weight)), 1e-6F};
    head->projection = weights.add("sum", 0, {.parts = {{projection, f32}}});
    head->common_tokens = 32;
    head->common_output.add("common", 0, {.parts = {weights.recipe(head->layer.head).parts[0].rows(0, 32)}});
    weights.load(checkpoint, *device_, {.threads = 1});
    head->common_output.load(checkpoint, *device_, {.threads = 1});
    attach_draft_head(network_, std::move(head));
  }

  /// A random DFlash draft. It is right as often as it shares the noise of a hot draw.
  void add_block_head() {
    const RandomLlama files(RandomLlama::Dflash{});
    const Checkpoint checkpoint(files.folder());
    std::shared_ptr<DraftHead> head = read_draft_head(checkpoint, describe_network(checkpoint_), checkpoint_, {});
    head->layer.weights.load(checkpoint, *device_, {.threads = 1});
    head->common_output.load(checkpoint_, *device_, {.threads = 1});
    attach_draft_head(network_, std::move(head));
  }

  /// Repeats the last MLP, so that a head is small beside the model.
  void deepen(int64_t blocks) { network_.blocks.insert(network_.blocks.end(), blocks, Block(network_.blocks.back())); }

 private:
  Tensor upload(int64_t rows, const std::vector<float>& values) {
    const int64_t size = std::ssize(values);
    buffers_.push_back(device_->allocate(size * 4));
    device_->upload(buffers_.back().get(), values.data(), size * 4);
    return {buffers_.back().get(), DType::f32, rows, size / rows};
  }

  /// It borrows the head as its projection, and forgets slowly, so that a wrong state shows.
  void add_recurrent_layer() {
    constexpr DeltaShape kShape{1, 2, 16, 16, 4};
    std::mt19937 random(2);
    std::vector<float> filter(kShape.channels() * kShape.taps);
    for (float& tap : filter) tap = std::normal_distribution<float>(0, 0.5F)(random);
    const DeltaNet layer{.shape = kShape,
                         .filter = upload(kShape.channels(), filter),
                         .decay_rate = upload(1, {-0.001F, -0.05F}),
                         .decay_bias = upload(1, {0, 0}),
                         .norm = {upload(1, std::vector<float>(kShape.value_dim, 0.5F)), 1e-6F}};
    const auto emit = [this, layer](Graph& g, const Tensor& x) {
      const Tensor all = g.activation(x.rows, RandomLlama::kVocab);
      g.add(Matmul{.x = x, .w = g[network_.head], .y = all, .norm = g[network_.head_norm]});
      DeltaNet op = layer;
      op.qkv = all.col_range(0, layer.shape.channels());
      op.gate = all.col_range(layer.shape.channels(), x.cols);
      op.strength = all.col_range(0, 2);
      op.decay = all.col_range(2, 2);
      op.y = g.activation(x.rows, x.cols);
      op.states = g.step().states[0];
      op.batch = g.step().batch;
      g.add(op);
      g.add(Elementwise{.a = op.y, .c = x, .y = x});
    };
    network_.states.push_back(kShape.state_floats());
    network_.blocks.insert(network_.blocks.begin(), {emit, Reach::writes_cache});
  }

  Device* device_;
  RandomLlama files_;
  Checkpoint checkpoint_;
  std::vector<Buffer> buffers_;
  Network network_;
};

}  // namespace bitmill
