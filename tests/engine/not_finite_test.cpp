// NaN or infinite outputs end the request that has them in an error, and no other.
#include <cmath>

#include "backends/cpu/cpu_device.h"
#include "backends/sim/sim_device.h"
#include "engine/encoder.h"
#include "engine/engine_fixture.h"
#include "quant/encode.h"

namespace bitmill {
namespace {

Request spoiled(Request request, int64_t row, float value = NAN) {
  request.embeddings = {{row, std::vector<float>(RandomLlama::kHidden, 0.1F)}};
  request.embeddings[0].values[3] = value;
  return request;
}

// Quantized activations, a maximum or a cap could each turn NaN into a number on its way to the logits.
void expect_failures(std::unique_ptr<Device> inner, const char* format) {
  WatchedDevice device(std::move(inner));
  TestModel model(device, kDense, format != nullptr ? &parse_format(format) : nullptr);
  model.network().logit_cap = 30;
  for (const auto& [value, kv_type] : {std::pair{NAN, KvType::f16}, {NAN, KvType::int8}, {INFINITY, KvType::f16}}) {
    Engine engine = model.engine({.context = 32, .kv_type = kv_type});
    for (const int64_t row : {0, 2}) {
      const Answer answer = generate(engine, spoiled({{1, 2, 3}, 1}, row, value));
      EXPECT_EQ(answer.finish, Finish::not_finite)
          << device.name() << ": " << value << " in row " << row << (kv_type == KvType::int8 ? ", int8" : "");
    }
  }
}

TEST(NotFinite, ReachesTheLogitsOnEachLevelOfTheCpu) {
  for (const std::string& level : cpu_levels()) {
    for (const char* format : std::initializer_list<const char*>{nullptr, "Q4_0", "Q8_0"}) {
      SCOPED_TRACE(level + " " + (format != nullptr ? format : "f32"));
      expect_failures(make_cpu_device({.threads = 1, .level = level}), format);
    }
  }
}

TEST(NotFinite, ReachesTheLogitsOnTheGpuKernels) {
  for (const char* profile : {"hopper", "apple"}) {
    SCOPED_TRACE(profile);
    expect_failures(make_sim_device({.profile = profile}), "Q4_0");
  }
}

TEST_F(EngineTest, OnlyTheRequestWithNanFailsHoweverItDraws) {
  const Tokens prompt = prompt_of(10, 1);
  const std::vector<Request> kinds{{prompt, 9},
                                   {prompt, 9, {.temperature = 1}},
                                   {.prompt = prompt, .max_tokens = 9, .logprobs = 2},
                                   {.prompt = prompt, .max_tokens = 9, .logprobs = 0, .prompt_logprobs = true},
                                   {.prompt = prompt, .max_tokens = 9, .rules = {.suppress_tokens = {0}}}};
  Engine engine = make_engine(64, 3);
  const Tokens expected = recomputed(prompt, 9);
  for (const Request& request : kinds) {
    const RequestId before = engine.submit({prompt, 9});
    const RequestId bad = engine.submit(spoiled(request, 8));
    const RequestId after = engine.submit({prompt, 9});
    Answers answers = finish(engine);
    EXPECT_EQ(answers[bad].finish, Finish::not_finite);
    EXPECT_TRUE(answers[bad].tokens.empty());
    EXPECT_EQ(answers[before].tokens, expected);
    EXPECT_EQ(answers[after].tokens, expected);
    EXPECT_EQ(engine.stats().pages_in_use, 0);
  }
  EXPECT_THROW(Drawn{.finish = Finish::not_finite}.throw_if_failed(), Error);
}

// On the CPU, whose attention lets the NaN of a guess spread to the rows before it.
TEST(NotFinite, AnAnswerKeepsTheTokensBeforeItWithOrWithoutGuesses) {
  WatchedDevice device(make_cpu_device({.threads = 1}));
  TestModel model(device, kDense);
  const TestModel sound(device, kDense);
  const Tokens prompt = prompt_of(3, 2);
  Engine plain = sound.engine({.context = 64});
  Tokens expected = generate(plain, {prompt, 3}).tokens;
  ASSERT_EQ(std::ranges::count(joined(prompt, expected), expected.back()), 1);
  // Adds a row of this table to each token's embedding.
  std::vector<float> table(size_t{RandomLlama::kVocab} * RandomLlama::kHidden);
  table[expected.back() * size_t{RandomLlama::kHidden}] = NAN;
  const auto spoil = [&](Graph& graph, const Tensor& x) {
    const Tensor addend = graph.activation(x.rows, x.cols);
    graph.add(GatherRows{{table.data(), DType::f32, RandomLlama::kVocab, x.cols}, graph.step().ids, addend});
    graph.add(Elementwise{.a = addend, .c = x, .y = x});
  };
  model.network().blocks.insert(model.network().blocks.begin(), {spoil});
  device.state().asynchronous = false;  // so that no id stands for an earlier draw
  for (const int64_t guesses : {0, 5}) {
    Engine engine = model.engine({.context = 64, .draft_tokens = guesses, .draft = &sound.network()});
    const Answer answer = generate(engine, {prompt, 20});
    EXPECT_EQ(answer.tokens, expected);
    EXPECT_EQ(answer.finish, Finish::not_finite);
  }
}

// The CPU's attention, like a GPU's, lets a NaN spread to the earlier rows of its step.
TEST(NotFinite, InThePagesOfAnotherRequestHarmsNobodyEvenIfThatOneWasCancelled) {
  WatchedDevice device(make_cpu_device({.threads = 1}));
  device.state().step_rows = 48;
  const TestModel model(device, kDense);
  const Request good{.prompt = prompt_of(200, 1), .max_tokens = 4, .logprobs = 1};
  Engine fresh = model.engine({.context = 256, .deterministic = true});
  const Answer expected = generate(fresh, good);
  for (const bool cancelled : {false, true}) {
    Engine engine = model.engine({.context = 256, .deterministic = true});
    const RequestId bad = engine.submit(spoiled(good, 42));
    engine.step();
    if (cancelled) engine.cancel(bad);
    EXPECT_EQ(finish(engine)[bad].finish, cancelled ? Finish::not_yet : Finish::not_finite);
    EXPECT_EQ(engine.cached_tokens(good), cancelled ? 42 : 0);
    EXPECT_TRUE(generate(engine, good).logprobs == expected.logprobs);
    EXPECT_EQ(engine.cached_tokens(good), cancelled ? 0 : 199);  // a second try keeps its pages to itself
  }
}

TEST_F(EngineTest, ScoresAndEmbeddingsThatAreNotFiniteAreErrors) {
  const std::vector<EncoderInput> texts{{{1, 2, 3}}};
  model_.network().embedding_scale = INFINITY;
  EXPECT_THROW(last_logits(texts[0].tokens), Error);
  model_.network().output = Output::embedding;
  model_.network().pooling.emplace();
  EXPECT_THROW(Encoder(device_, model_.network(), 32, KvType::f16, false).embed(texts), Error);
  model_.network().embedding_scale = 1;
  EXPECT_NO_THROW(Encoder(device_, model_.network(), 32, KvType::f16, false).embed(texts));
}

}  // namespace
}  // namespace bitmill
