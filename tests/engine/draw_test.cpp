// Logprobs, bias, penalties and speculation, against their definitions.
#include <cmath>

#include "engine/engine_fixture.h"

namespace bitmill {
namespace {

TEST_F(EngineTest, LogprobsAreThoseOfTheRawLogits) {
  Tokens text = prompt_of(10, 1);
  Engine engine = make_engine();
  const Answer answer = generate(
      engine, {.prompt = text, .max_tokens = 4, .sampling = {.temperature = 3}, .logprobs = 2, .logit_bias = {{7, 4}}});
  ASSERT_EQ(answer.logprobs.size(), 4 * 3);
  for (size_t i = 0; i < 4; ++i) {
    const std::vector<float> logits = last_logits(text);
    double mass = 0;
    for (const float logit : logits) mass += std::exp(logit);
    std::vector<float> sorted = logits;
    std::ranges::sort(sorted, std::greater());
    for (size_t j = 0; j < 3; ++j) {
      const auto [token, logprob] = answer.logprobs[3 * i + j];
      EXPECT_NEAR(logprob, logits[token] - std::log(mass), 1e-5);
      EXPECT_EQ(logits[token], j == 0 ? logits[answer.tokens[i]] : sorted[j - 1]);
    }
    text.push_back(answer.tokens[i]);
  }
}

TEST_F(EngineTest, APromptsLogprobsComeFirstEvenIfItIsCached) {
  const Tokens prompt = prompt_of(40, 1);
  Engine engine = make_engine();
  const Answer plain = generate(engine, {.prompt = prompt, .max_tokens = 2, .penalties = {.repetition = 2}});
  const Answer answer = generate(
      engine,
      {.prompt = prompt, .max_tokens = 2, .logprobs = 1, .prompt_logprobs = true, .penalties = {.repetition = 2}});
  EXPECT_EQ(answer.tokens, plain.tokens);
  ASSERT_EQ(answer.prompt, Tokens(prompt.begin() + 1, prompt.end()));
  const Tokens text = joined(prompt, answer.tokens);
  for (int64_t i = 1; i < std::ssize(text); ++i) {
    const std::vector<float> logits = last_logits({text.begin(), text.begin() + i});
    double mass = 0;
    for (const float logit : logits) mass += std::exp(logit);
    EXPECT_NEAR(answer.logprobs[2 * i - 2].logprob, logits[text[i]] - std::log(mass), 1e-5) << i;
    EXPECT_EQ(logits[answer.logprobs[2 * i - 1].token], std::ranges::max(logits)) << i;
  }
}

TEST_F(EngineTest, BiasAndPenaltiesFollowTheirFormulas) {
  const Tokens prompt = prompt_of(30, 2);
  const Tokens plain = recomputed(prompt, 16);
  for (const auto& [penalties, bias] : {std::pair{Penalties{}, -100.0F},
                                        {{.repetition = 1.8F}, 0.0F},
                                        {{.frequency = -0.4F}, 0.0F},
                                        {{.presence = -2}, 0.0F},
                                        {{0.7F, 0.3F, 0.5F}, 2.0F},
                                        {{.repetition = 0.01F, .frequency = 900, .window = 5}, 0.0F},
                                        {{.presence = 900, .window = 3}, 100.0F}}) {
    Tokens expected;
    while (expected.size() < plain.size()) {
      const Tokens text = joined(prompt, expected);
      const auto times_in = [window = penalties.window](std::span<const int32_t> tokens, int32_t token) {
        return std::ranges::count(tokens.last(std::min<int64_t>(std::ssize(tokens), window)), token);
      };
      std::vector<float> logits = last_logits(text);
      for (int32_t token = 0; token < RandomLlama::kVocab; ++token) {
        float& logit = logits[token];
        const auto count = static_cast<float>(times_in(expected, token));
        if (times_in(text, token) > 0) {
          logit = logit > 0 ? logit / penalties.repetition : logit * penalties.repetition;
        }
        if (count > 0) logit -= count * penalties.frequency + penalties.presence;
      }
      logits[plain[1]] += bias;
      expected.push_back(static_cast<int32_t>(std::ranges::max_element(logits) - logits.begin()));
    }
    EXPECT_NE(expected, plain);
    const Request request{.prompt = prompt, .max_tokens = 16, .penalties = penalties, .logit_bias = {{plain[1], bias}}};
    for (const int64_t guesses : {0, 7}) {  // those that are wrong must leave the counts as they were
      Engine engine = model_.engine({.context = 128, .draft_tokens = guesses, .draft = &model_.network()});
      EXPECT_EQ(generate(engine, request).tokens, expected);
    }
  }
}

TEST_F(EngineTest, ADraftThatAgreesGivesSeveralTokensAStepEvenWhenSampling) {
  const Request request{prompt_of(12, 3), 41, {.temperature = 1, .seed = 5}};
  Engine plain = make_engine();
  Engine engine = model_.engine({.context = 128, .draft_tokens = 4, .draft = &model_.network()});
  EXPECT_EQ(generate(engine, request).tokens, generate(plain, request).tokens);
  EXPECT_EQ(engine.stats().steps, 1 + 40 / 5);
  EXPECT_EQ(engine.stats().accepted_tokens, 32);
}

// Otherwise the time to the second token would tell one client what another has sent.
TEST_F(EngineTest, ADraftModelFindsNoPrefixOfAnotherScope) {
  Engine engine = model_.engine({.context = 128, .slots = 2, .draft_tokens = 2, .draft = &model_.network()});
  const auto steps_in = [&](const char* scope) {
    device().steps.clear();
    generate(engine, {.prompt = prompt_of(70, 1), .max_tokens = 5, .cache_scope = scope});
    return device().steps.size();
  };
  const size_t first = steps_in("a");
  EXPECT_EQ(steps_in("b"), first);
  EXPECT_LT(steps_in("a"), first);
}

TEST_F(EngineTest, NgramsContinueARepetitionAndStopAtTheLimitOrAnEndToken) {
  Request request{.prompt = Tokens(6, 9), .max_tokens = 20, .logit_bias = {{9, 100}}};
  Engine engine = model_.engine({.context = 128, .draft_tokens = 7});
  EXPECT_EQ(generate(engine, request).tokens, Tokens(20, 9));
  EXPECT_EQ(engine.stats().steps, 4);

  request.penalties.frequency = 30;  // four times are too many
  request.logit_bias.push_back({3, 25});
  request.end_tokens = {3};
  EXPECT_EQ(generate(engine, request).tokens, (Tokens{9, 9, 9, 3}));
}

TEST_F(EngineTest, AutoGuessesNothingForATextThatCannotBeGuessedAndMostOfOneThatRepeats) {
  for (const bool asynchronous : {false, true}) {
    device().asynchronous = asynchronous;
    Engine engine = model_.engine({.context = 512, .draft_tokens = kAutoDraftTokens});
    engine.limit_vocabulary(16);  // so that n-grams come again all the time, and go on at random
    generate(engine, {{1}, 400, {.temperature = 100}});
    EXPECT_LE(engine.stats().drafted_tokens, 4);
    const int64_t steps = engine.stats().steps;
    EXPECT_EQ(generate(engine, {.prompt = {1}, .max_tokens = 100, .logit_bias = {{9, 100}}}).tokens, Tokens(100, 9));
    EXPECT_LT(engine.stats().steps - steps, 28);
  }
}

TEST_F(EngineTest, AutoGuessesNothingInALargeBatch) {
  Engine engine = model_.engine({.context = 32, .slots = 40, .draft_tokens = kAutoDraftTokens});
  for (int i = 0; i < 40; ++i) engine.submit({.prompt = {1}, .max_tokens = 12, .logit_bias = {{9, 100}}});
  finish(engine);
  EXPECT_EQ(engine.stats().drafted_tokens, 0);
}

TEST_F(EngineTest, AnAssumedAcceptanceGivesTheTokensAStepOfAGeometricSeries) {
  for (const auto& [acceptance, expected] : {std::pair{0.0, 1.0}, {0.5, 1.875}, {1.0, 4.0}}) {
    Engine engine = model_.engine({.context = 512, .draft_tokens = 3, .assumed_acceptance = acceptance});
    generate(engine, {{1}, 401});
    const EngineStats stats = engine.stats();
    EXPECT_NEAR(400 / static_cast<double>(stats.steps - 1), expected, acceptance == 0.5 ? 0.2 : 0);
    EXPECT_GE(stats.drafted_tokens, 3 * (stats.steps - 1) - 6);  // the last steps have less left to guess
  }
}

TEST_F(EngineTest, WrongGuessesSoonBecomeRare) {
  const TestModel other(device_, kOnlyRecurrent);
  const Request request{prompt_of(5, 4), 120};
  Engine plain = make_engine();
  Engine engine = model_.engine({.context = 128, .draft_tokens = 8, .draft = &other.network()});
  EXPECT_EQ(generate(engine, request).tokens, generate(plain, request).tokens);
  EXPECT_GT(engine.stats().drafted_tokens, 0);
  EXPECT_LT(engine.stats().drafted_tokens, 60);
}

}  // namespace
}  // namespace bitmill
