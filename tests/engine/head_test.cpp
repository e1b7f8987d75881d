// A draft head: what it guesses, and that the text does not show it.
#include <cmath>

#include "backends/cpu/cpu_device.h"
#include "backends/sim/sim_device.h"
#include "engine/engine_fixture.h"

namespace bitmill {
namespace {

/// The tokens of each of the first steps.
std::vector<Tokens> first_steps(Engine& engine, const std::vector<Request>& requests, int count) {
  for (const Request& request : requests) engine.submit(request);
  std::vector<Tokens> steps(count);
  for (Tokens& tokens : steps) {
    for (const Drawn& drawn : engine.step()) tokens.push_back(drawn.token);
  }
  return steps;
}

class HeadTest : public testing::TestWithParam<Architecture> {
 protected:
  HeadTest() { model_.add_draft_head(); }

  WatchedDevice device_{make_cpu_device({.threads = 1})};
  TestModel model_{device_, GetParam()};
};

INSTANTIATE_TEST_SUITE_P(Engine, HeadTest, testing::Values(kDense, kWindowedRecurrent),
                         [](const auto& test) { return test.param.name; });

// A wrong position, seed, state or feature row in a patch would change a guess or a token.
void expect_the_same_guesses_when_queued_ahead(WatchedDevice& device, const TestModel& model) {
  Request moved{prompt_of(30, 2), 200, {.temperature = 1, .seed = 2}};
  moved.embeddings = {model.embeddings(2, {5, 6, 7})};
  moved.embeddings[0].positions = {0, 0, 1};
  for (const bool has_rules : {false, true}) {
    std::vector<Request> requests{{prompt_of(5, 1), 200, {.temperature = 2, .seed = 1}}, moved};
    requests[0].penalties.repetition = has_rules ? 1.2F : 1;
    std::vector<std::vector<Tokens>> runs;
    for (const bool asynchronous : {false, true}) {
      device.state().asynchronous = asynchronous;
      Engine engine = model.engine({.context = 256, .slots = 2, .deterministic = true, .draft_tokens = 3});
      runs.push_back(first_steps(engine, requests, 30));
      EXPECT_EQ(engine.stats().steps, asynchronous ? 31 : 30);
      EXPECT_GT(engine.stats().accepted_tokens, 20);
      EXPECT_LT(engine.stats().accepted_tokens, engine.stats().drafted_tokens - 20);
    }
    EXPECT_EQ(runs[0], runs[1]);
  }
}

TEST_P(HeadTest, AStepThatIsQueuedAheadGuessesAsIfTheHostHadWaited) {
  expect_the_same_guesses_when_queued_ahead(device_, model_);
  detach_draft_head(model_.network());
  model_.add_block_head();
  expect_the_same_guesses_when_queued_ahead(device_, model_);
}

// `score` gives the logits of blocks that follow one another, and those are compared with transformers.
TEST_P(HeadTest, ABlocksGuessesAreTheLikeliestTokensOfItsLogits) {
  constexpr int64_t kBlock = 4;
  constexpr int64_t kVocab = 20;  // all common
  detach_draft_head(model_.network());
  model_.add_block_head();
  // Since every guess counts as right, the answers show them.
  Engine engine = model_.engine({.context = 64, .slots = 2, .draft_tokens = kBlock - 1, .assumed_acceptance = 1});
  engine.limit_vocabulary(kVocab);
  engine.warm_up();
  const std::vector<Tokens> prompts{prompt_of(2 * kBlock, 1), prompt_of(kBlock, 2)};
  for (const Tokens& prompt : prompts) engine.submit({.prompt = prompt, .max_tokens = 1 + kBlock, .stable_tokens = 0});
  for (const auto& [id, answer] : finish(engine)) {
    const Tokens& prompt = prompts[id - 1];
    Tokens guesses;
    const auto note_guesses = [&](int64_t, std::span<const float> rows) {
      for (auto row = rows.begin(); row != rows.end(); row += RandomLlama::kVocab) {
        guesses.push_back(static_cast<int32_t>(std::max_element(row, row + kVocab) - row));
      }
    };
    engine.score(joined(prompt, answer.tokens), kBlock, note_guesses, /*of_head=*/true);
    EXPECT_EQ(Tokens(answer.tokens.begin() + 1, answer.tokens.end() - 1), Tokens(guesses.end() - 3, guesses.end()));
  }
}

TEST_P(HeadTest, AGuessIsTheLikeliestTokenOfTheHeadsLogitsOnTheWholeText) {
  const Tokens prompt = prompt_of(40, 1);
  for (const int64_t vocab : {RandomLlama::kVocab, 20}) {  // the second has only common tokens
    Engine engine = model_.engine({.context = 256, .draft_tokens = 1});
    engine.limit_vocabulary(vocab);
    Tokens text = prompt;
    for (int32_t& token : text) token %= vocab;
    const Answer answer = generate(engine, {text, 100});
    text = joined(text, answer.tokens);
    Tokens guesses(2);
    const auto note_guesses = [&](int64_t, std::span<const float> rows) {
      for (auto row = rows.begin(); row != rows.end(); row += RandomLlama::kVocab) {
        guesses.push_back(static_cast<int32_t>(std::max_element(row, row + vocab) - row));
      }
    };
    engine.score(text, 7, note_guesses, /*of_head=*/true);
    int64_t right = 0;
    for (size_t place = prompt.size() + 1; place + 1 < text.size(); ++place) {
      if (guesses[place] != text[place]) continue;
      ++right;
      ++place;
    }
    EXPECT_GT(right, 0);
    EXPECT_NEAR(engine.stats().accepted_tokens, right, 1);  // a step that is queued ahead may forgo the last guess
  }
}

TEST_P(HeadTest, NoTokenIsFedTwiceAndTheWholeAnswerStaysCached) {
  Request request{prompt_of(12, 3), 60, {.temperature = 3, .seed = 5}};
  Engine plain = model_.engine({.context = 128});
  const Tokens tokens = generate(plain, request).tokens;
  for (int64_t last = 20; last < 30; ++last) {
    request.end_tokens = {tokens[last]};
    Engine engine = model_.engine({.context = 128, .draft_tokens = 4});
    const Tokens answer = generate(engine, request).tokens;
    EXPECT_EQ(answer, Tokens(tokens.begin(), std::ranges::find(tokens, tokens[last]) + 1));
    const Tokens next = joined(joined(request.prompt, answer), {1, 2});
    const Answer second = generate(engine, {next, 5});
    EXPECT_EQ(second.cached, std::ssize(next) - 2);
    EXPECT_EQ(second.tokens, generate(plain, {next, 5}).tokens);
  }
}

TEST_P(HeadTest, AutoFollowsTheAcceptance) {
  model_.deepen(30);
  const auto guesses_a_token = [&](double acceptance, int64_t batch) {
    Engine engine = model_.engine(
        {.context = 256, .slots = batch, .draft_tokens = kAutoDraftTokens, .assumed_acceptance = acceptance});
    for (int64_t i = 0; i < batch; ++i) engine.submit({{1}, batch > 1 ? 6 : 120});
    finish(engine);
    return static_cast<double>(engine.stats().drafted_tokens) / static_cast<double>(engine.stats().generated_tokens);
  };
  EXPECT_LT(guesses_a_token(0, 1), 0.08);
  EXPECT_GT(guesses_a_token(1, 1), 0.4);
  EXPECT_EQ(guesses_a_token(1, 40), 0);
}

// Filling this head's cache costs a twentieth of a step, which a batch too large for guesses cannot afford.
TEST_P(HeadTest, ThatHasRestedGuessesAgain) {
  model_.deepen(70);
  device_.state().poisons = true;
  Engine engine = model_.engine({.context = 256, .slots = 33, .deterministic = true, .draft_tokens = kAutoDraftTokens});
  const Request request{{1}, 250, {.temperature = 6, .seed = 1}};
  const RequestId id = engine.submit(request);
  for (int i = 0; i < 32; ++i) engine.submit({{2}, 24});
  Answers answers;
  while (answers[id].tokens.size() < 40) step(engine, answers);
  EXPECT_EQ(engine.stats().drafted_tokens, 0);
  answers = finish(engine, answers);
  EXPECT_GT(engine.stats().accepted_tokens, 30);
  Engine plain = model_.engine({.context = 256, .deterministic = true});
  EXPECT_EQ(answers[id].tokens, generate(plain, request).tokens);
}

TEST(Head, ThatGivesNaNChangesNoToken) {
  WatchedDevice device(make_cpu_device({.threads = 1}));
  TestModel model(device, kRecurrent);
  model.add_draft_head(NAN);
  const Request request{prompt_of(12, 3), 30, {.temperature = 1, .seed = 5}};
  Engine plain = model.engine({.context = 64});
  Engine engine = model.engine({.context = 64, .draft_tokens = 3});
  EXPECT_EQ(generate(engine, request).tokens, generate(plain, request).tokens);
}

TEST(Head, GuessesOnTheGpuKernelsAsOnTheReference) {
  for (const bool is_block : {false, true}) {
    std::vector<std::vector<Tokens>> runs;
    for (const bool is_gpu : {false, true}) {
      WatchedDevice device(is_gpu ? make_sim_device({}) : make_ref_device());
      TestModel model(device, kRecurrent);
      is_block ? model.add_block_head() : model.add_draft_head();
      Engine engine = model.engine({.context = 64, .draft_tokens = 2});
      runs.push_back(first_steps(engine, {{prompt_of(3, 1), 50, {.temperature = 3, .seed = 1}}}, 6));
      EXPECT_GT(engine.stats().accepted_tokens, 0);
    }
    EXPECT_EQ(runs[0], runs[1]);
  }
}

/// How many standard deviations Pearson's statistic of some answers lies above its mean, by Wilson and Hilferty.
double distance_from_model(const TestModel& model, std::optional<double> assumed_acceptance) {
  constexpr int kTokens = 3;
  constexpr int kAnswers = 800;
  const Tokens prompt{1, 2};
  Engine engine =
      model.engine({.context = 32, .slots = 8, .draft_tokens = 2, .assumed_acceptance = assumed_acceptance});
  engine.limit_vocabulary(kTokens);
  for (uint64_t seed = 0; seed < kAnswers; ++seed) {
    engine.submit(
        {.prompt = prompt, .max_tokens = 4, .sampling = {.temperature = 1, .seed = seed}, .stable_tokens = 0});
  }
  std::map<Tokens, double> counts;
  for (const auto& [id, answer] : finish(engine)) ++counts[answer.tokens];
  EXPECT_GT(engine.stats().accepted_tokens, kAnswers / 10);

  // Answers that are expected fewer than five times share one class.
  double statistic = 0;
  double classes = 1;
  double rare_seen = kAnswers;
  double rare_expected = kAnswers;
  for (int number = 0; number < kTokens * kTokens * kTokens * kTokens; ++number) {
    Tokens answer;
    for (int rest = number; answer.size() < 4; rest /= kTokens) answer.push_back(rest % kTokens);
    double expected = kAnswers;
    engine.score(joined(prompt, answer), INT64_MAX, [&](int64_t, std::span<const float> logits) {
      for (size_t i = 0; i < answer.size(); ++i) {
        const float* row = &logits[(prompt.size() - 1 + i) * RandomLlama::kVocab];
        expected *= std::exp(row[answer[i]]) / (std::exp(row[0]) + std::exp(row[1]) + std::exp(row[2]));
      }
    });
    if (expected < 5) continue;
    statistic += std::pow(counts[answer] - expected, 2) / expected;
    ++classes;
    rare_seen -= counts[answer];
    rare_expected -= expected;
  }
  statistic += std::pow(rare_seen - rare_expected, 2) / rare_expected;
  const double variance = 2 / (9 * (classes - 1));
  return (std::cbrt(statistic / (classes - 1)) - 1 + variance) / std::sqrt(variance);
}

TEST(Head, LeavesTheDistributionAsItIsWhileTakingGuessesOnTrustDoesNot) {
  WatchedDevice device(make_cpu_device({.threads = 1}));
  device.state().step_rows = 64;
  TestModel model(device, kRecurrent);
  model.add_draft_head(2);  // so that its odds are not the model's
  EXPECT_LT(distance_from_model(model, std::nullopt), 3);
  EXPECT_GT(distance_from_model(model, 0.4), 5);
}

}  // namespace
}  // namespace bitmill
