// Prompts with spans of embeddings, and rows whose positions are not their slots.
#include <set>

#include "backends/cpu/cpu_device.h"
#include "backends/sim/sim_device.h"
#include "engine/engine_fixture.h"
#include "engine/transcript.h"
#include "models/graph.h"

namespace bitmill {
namespace {

TEST(Embeddings, ThatAreTheTokensOwnGiveTheSameLogitsOnEachBackEnd) {
  const auto expect_same = [](std::unique_ptr<Device> inner, const Architecture& architecture) {
    WatchedDevice device(std::move(inner));
    const TestModel model(device, architecture);
    const Tokens first = prompt_of(14, 1);  // crosses into a second step
    const Tokens second = prompt_of(2, 2);  // ends the prompt
    Request request{.prompt = joined(joined(joined({5, 6, 7}, first), {8}), second), .max_tokens = 2, .logprobs = 5};
    Engine engine = model.engine({.context = 64, .deterministic = true});
    const Answer expected = generate(engine, request);
    request.prompt = joined(joined(joined({5, 6, 7}, Tokens(14)), {8}), Tokens(2));
    request.embeddings = {model.embeddings(3, first), model.embeddings(18, second)};
    EXPECT_TRUE(generate(engine, request).logprobs == expected.logprobs);
  };
  expect_same(make_ref_device(), kWindowedRecurrent);
  expect_same(make_cpu_device({.threads = 1}), kWindowedRecurrent);
  expect_same(make_sim_device({}), kDense);
}

TEST_F(EngineTest, OnlyTheSameEmbeddingsAtTheSamePositionsAreFoundInTheCache) {
  Request request{.prompt = prompt_of(100, 1), .embeddings = {model_.embeddings(40, prompt_of(30, 2))}};
  const auto found_after = [&](const Request& earlier) {
    Engine engine = make_engine();
    generate(engine, earlier);
    const int64_t foreseen = engine.cached_tokens(request);
    EXPECT_EQ(generate(engine, request).cached, foreseen);
    return foreseen;
  };
  EXPECT_EQ(found_after(request), 99);
  EXPECT_EQ(found_after({request.prompt}), 40);
  Request other = request;
  float& value = other.embeddings[0].values[9 * RandomLlama::kHidden + 5];
  value = std::nextafter(value, 9.0F);
  EXPECT_EQ(found_after(other), 49);
  other = request;
  other.embeddings[0].positions.resize(30);
  EXPECT_EQ(found_after(other), 41);
}

TEST_F(EngineTest, DeferredEmbeddingsAreComputedOnlyIfTheCacheLacksThem) {
  const EmbeddingSpan given = model_.embeddings(40, prompt_of(30, 2));
  int computed = 0;
  const auto deferred = [&](const char* digest) {
    const auto compute = [&] {
      ++computed;
      return given.values;
    };
    return Request{.prompt = prompt_of(100, 1),
                   .max_tokens = 3,
                   .embeddings = {{.first = 40, .deferred = {30, digest, std::async(std::launch::deferred, compute)}}}};
  };
  Engine engine = make_engine();
  const Tokens expected =
      generate(engine, {.prompt = prompt_of(100, 1), .max_tokens = 3, .embeddings = {given}}).tokens;
  EXPECT_EQ(generate(engine, deferred("a")).tokens, expected);
  EXPECT_EQ(generate(engine, deferred("a")).cached, 99);
  EXPECT_EQ(computed, 1);
  EXPECT_EQ(generate(engine, deferred("b")).cached, 40);
  EXPECT_EQ(computed, 2);
}

TEST_F(EngineTest, NoStepEndsWithinASpanWhoseRowsSeeEachOther) {
  constexpr int64_t kRows = 150;  // more than a step takes beside running answers
  std::set<int64_t> seen;
  const auto watch = [&](Graph& g, const Tensor&) {
    for (const StepSpan& span : g.step().spans) seen.insert(span.inputs.rows);
  };
  model_.network().blocks.insert(model_.network().blocks.begin(), {watch});
  model_.network().joint_spans = true;
  Engine engine = model_.engine({.context = 384, .slots = 3, .longest_span = kRows});
  engine.submit({prompt_of(3, 9), 12});
  engine.step();
  for (const int64_t first : {0, 9}) {
    engine.submit({.prompt = prompt_of(first + 2 * kRows + 2, first),
                   .embeddings = {model_.embeddings(first, prompt_of(kRows, 2)),
                                  model_.embeddings(first + kRows, prompt_of(kRows, 3))}});
  }
  EXPECT_EQ(finish(engine).size(), 3);
  EXPECT_EQ(seen, std::set{kRows});
  EXPECT_THROW(engine.check({.prompt = Tokens(300), .embeddings = {model_.embeddings(0, Tokens(290))}}), Error);
}

TEST(Transcript, GoesOnAfterTheLargestPositionOfASpan) {
  const Transcript text(Tokens(9), "", {{2, std::vector<float>(4), {0, 1, 1, 0}}, {7, std::vector<float>(2)}});
  Tokens positions;
  for (int row = 0; row < 11; ++row) positions.push_back(text.position(row));
  EXPECT_EQ(positions, (Tokens{0, 1, 2, 3, 3, 2, 4, 5, 6, 7, 8}));
}

// In a network of one layer, a later row sees only each token and its position, not where in the cache it lies.
TEST_F(EngineTest, RowsThatSwapSlotsButKeepTheirPositionsGiveTheSameAnswer) {
  model_.network().blocks.resize(model_.network().blocks.size() / RandomLlama::kLayers);
  Engine engine = make_engine();
  const auto logprob = [&](const Tokens& rows, const Tokens& positions) {
    Request request{.prompt = prompt_of(20, 1), .max_tokens = 3, .logprobs = 0};
    request.embeddings = {model_.embeddings(13, rows)};
    request.embeddings[0].positions = positions;
    return generate(engine, request).logprobs.back().logprob;
  };
  const float expected = logprob({1, 2, 3, 4}, {});
  EXPECT_NEAR(logprob({4, 3, 2, 1}, {3, 2, 1, 0}), expected, 1e-5);
  EXPECT_GT(std::abs(logprob({4, 3, 2, 1}, {}) - expected), 1e-3);
}

TEST_F(EngineTest, SpansThatDoNotFitThePromptAreRefused) {
  const Engine engine = make_engine();
  const std::vector<float> two_rows(2 * size_t{RandomLlama::kHidden});
  const std::vector<std::vector<EmbeddingSpan>> all{
      {{-1, two_rows}},        {{4, two_rows}},          {{0, {1, 2}}},        {{0}},
      {{0, two_rows, {0, 2}}}, {{0, two_rows, {-1, 0}}}, {{0, two_rows, {0}}}, {{0, two_rows}, {1, two_rows}}};
  for (const auto& spans : all) EXPECT_THROW(engine.check({.prompt = Tokens(5), .embeddings = spans}), Error);
  EXPECT_NO_THROW(engine.check({.prompt = Tokens(5), .embeddings = {{0, two_rows}, {3, two_rows, {1, 0}}}}));
}

}  // namespace
}  // namespace bitmill
