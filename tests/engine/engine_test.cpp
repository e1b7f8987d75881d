// However requests are batched, chunked, cached or queued ahead, each gets the tokens that it would get alone.
#include "engine/engine.h"

#include <gtest/gtest.h>

#include <set>

#include "engine/random_llama.h"
#include "engine/watched_device.h"

namespace bitmill {
namespace {

using Tokens = std::vector<int32_t>;

Tokens prompt_of(int length, int seed) {
  std::mt19937 random(seed);
  Tokens tokens(length);
  for (int32_t& token : tokens) token = static_cast<int32_t>(random() % RandomLlama::kVocab);
  return tokens;
}

Tokens joined(Tokens first, const Tokens& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

struct Answer {
  Tokens tokens;
  Finish finish = Finish::not_yet;
};
using Answers = std::map<int64_t, Answer>;

void step(Engine& engine, Answers& answers) {
  for (const Drawn& drawn : engine.step()) {
    answers[drawn.slot].tokens.push_back(drawn.token);
    answers[drawn.slot].finish = drawn.finish;
  }
}

Answers finish(Engine& engine, Answers answers = {}) {
  while (engine.busy()) step(engine, answers);
  return answers;
}

Answer generate(Engine& engine, const Request& request) {
  engine.start(0, request);
  return finish(engine)[0];
}

class EngineTest : public testing::Test {
 protected:
  explicit EngineTest(int window = 0) : files_(window) { network_.weights.load(checkpoint_, device_, {.threads = 1}); }

  WatchedDevice::State& device() { return device_.state(); }
  Engine make_engine(int64_t context = 128, int64_t slots = 1) { return {device_, network_, {context, slots}}; }

  /// The greedy answer, from the logits of the whole text so far for each token.
  Tokens recomputed(Tokens text, int count) {
    const int64_t step_rows = std::exchange(device().step_rows, 256);  // one step, and so no ring
    Engine engine = make_engine(256);
    device().step_rows = step_rows;
    for (int i = 0; i < count; ++i) {
      int32_t best = 0;
      engine.score(text, INT64_MAX, [&](int64_t, std::span<const float> logits) {
        const std::span last = logits.last(RandomLlama::kVocab);
        best = static_cast<int32_t>(std::ranges::max_element(last) - last.begin());
      });
      text.push_back(best);
    }
    return {text.end() - count, text.end()};
  }

 private:
  RandomLlama files_;
  Checkpoint checkpoint_{files_.folder()};
  WatchedDevice device_;
  Network network_ = describe_network(checkpoint_, nullptr);
};

TEST_F(EngineTest, GreedyTokensAreTheArgmaxWhetherOrNotStepsAreQueuedAhead) {
  const Tokens prompt = prompt_of(27, 11);  // two chunks, and an answer that crosses into a second page
  const Tokens expected = recomputed(prompt, 12);
  ASSERT_GT(std::set(expected.begin(), expected.end()).size(), 4);
  for (const bool asynchronous : {false, true}) {
    device().asynchronous = asynchronous;
    Engine engine = make_engine();
    const Answer answer = generate(engine, {prompt, 12});
    EXPECT_EQ(answer.tokens, expected);
    EXPECT_EQ(answer.finish, Finish::max_tokens);
  }
}

TEST_F(EngineTest, ADecodeStepIsOneUploadOneRunAndOneCopyQueuedBeforeTheLastIsAwaited) {
  Engine engine = make_engine();
  generate(engine, {{1}, 2});
  device().log.clear();
  generate(engine, {{2}, 4});
  EXPECT_EQ(device().log, "URBURBWURBWURBWW");
}

TEST_F(EngineTest, PromptChunksShareStepsWithDecodeRows) {
  const std::vector<Request> requests{{prompt_of(3, 1), 14},
                                      {prompt_of(40, 2), 5, {.temperature = 1, .top_k = 20, .seed = 7}},
                                      {prompt_of(21, 3), 8, {.temperature = 2, .seed = 8}}};
  Engine engine = make_engine(64, 3);
  Answers answers;
  for (int64_t slot = 0; slot < 3; ++slot) {
    engine.start(slot, requests[slot]);
    step(engine, answers);
  }
  answers = finish(engine, answers);
  EXPECT_GT(std::ranges::count(device().steps, std::pair<int64_t, int64_t>(WatchedDevice::kStepRows, 1)), 0);
  for (int64_t slot = 0; slot < 3; ++slot) {
    Engine alone = make_engine();
    EXPECT_EQ(answers[slot].tokens, generate(alone, requests[slot]).tokens) << slot;
  }
}

TEST_F(EngineTest, AnEndTokenStopsTheAnswerAndLeavesACacheThatTheNextTurnCanUse) {
  const Tokens prompt = prompt_of(30, 4);
  Tokens expected = recomputed(prompt, 4);
  expected.erase(std::ranges::find(expected, expected.back()) + 1, expected.end());
  Engine engine = make_engine();
  const Answer answer = generate(engine, {.prompt = prompt, .max_tokens = 50, .end_tokens = {expected.back()}});
  EXPECT_EQ(answer.tokens, expected);
  EXPECT_EQ(answer.finish, Finish::end_token);

  const Tokens next = joined(joined(prompt, expected), prompt_of(5, 5));
  EXPECT_EQ(engine.start(0, {next, 6}), std::ssize(next) - 5);
  EXPECT_EQ(finish(engine)[0].tokens, recomputed(next, 6));
}

TEST_F(EngineTest, ARequestThatIsReplacedMidwayKeepsOnlyTheSharedPrefix) {
  Engine engine = make_engine();
  Tokens prompt = prompt_of(40, 6);
  engine.start(0, {prompt, 50});
  for (int i = 0; i < 5; ++i) engine.step();
  prompt[20] = (prompt[20] + 1) % RandomLlama::kVocab;
  EXPECT_EQ(engine.start(0, {prompt, 6}), 20);
  EXPECT_EQ(finish(engine)[0].tokens, recomputed(prompt, 6));
}

TEST_F(EngineTest, TheContextEndsAnAnswerAndRefusesAPromptThatFillsIt) {
  Engine engine = make_engine(32);
  const Answer answer = generate(engine, {prompt_of(29, 7), 50});
  EXPECT_EQ(answer.tokens.size(), 3);
  EXPECT_EQ(answer.finish, Finish::context_full);
  EXPECT_THROW(engine.start(0, {prompt_of(32, 7), 1}), Error);
}

TEST_F(EngineTest, IdsBeyondTheTokenizerAreNeverDrawn) {
  Engine engine = make_engine();
  const Request request{{1}, 30, {.temperature = 100}};
  EXPECT_GE(std::ranges::max(generate(engine, request).tokens), 10);
  engine.limit_vocabulary(10);
  EXPECT_LT(std::ranges::max(generate(engine, request).tokens), 10);
}

TEST_F(EngineTest, AFailedStepLeavesTheEngineUsable) {
  const Tokens prompt = prompt_of(20, 8);
  Engine engine = make_engine();
  engine.start(0, {prompt, 9});
  engine.step();
  device().broken = true;
  EXPECT_THROW(engine.step(), Error);
  device().broken = false;
  EXPECT_FALSE(engine.busy());
  EXPECT_EQ(generate(engine, {prompt, 4}).tokens, recomputed(prompt, 4));
}

TEST_F(EngineTest, OnlyAContextThatNobodyAskedForIsCutToTheFreeMemory) {
  device().free_bytes = 4 << 20;
  EXPECT_THROW(make_engine(RandomLlama::kContext), Error);
  const Engine engine = make_engine(0);
  EXPECT_GE(engine.context(), 1024);
  EXPECT_GT(device().free_bytes, 1 << 20);
}

TEST_F(EngineTest, ActivationsTakeWhatTheStepsNeedNotWhatTheLargestCould) {
  const auto memory_used = [&](int64_t step_rows) {
    device().step_rows = step_rows;
    const int64_t before = device().free_bytes;
    Engine engine = make_engine(1 << 18);
    generate(engine, {prompt_of(10, 9), 3});
    return before - device().free_bytes;
  };
  EXPECT_LT(memory_used(1 << 18) - memory_used(16), 20 << 20);  // the largest step would take 160 MiB
}

TEST_F(EngineTest, StepsShrinkUntilTheirActivationsAreModest) {
  device().step_rows = 1 << 20;      // would take 640 MiB
  device().free_bytes = 1040 << 20;  // the cache takes 512, and the back end twice the activations
  EXPECT_EQ(make_engine(1 << 20).context(), 1 << 20);
}

/// With steps of 16 rows, the sliding layer has a ring of 96 tokens.
class WindowTest : public EngineTest {
 protected:
  WindowTest() : EngineTest(40) {}
};

TEST_F(WindowTest, SequencesKeepTheirAnswersAsTheirRingsWrap) {
  const std::vector<Tokens> prompts{prompt_of(93, 1), prompt_of(205, 2)};
  Engine engine = make_engine(256, 2);
  for (int64_t slot = 0; slot < 2; ++slot) engine.start(slot, {prompts[slot], 6});
  Answers answers = finish(engine);
  for (int64_t slot = 0; slot < 2; ++slot) EXPECT_EQ(answers[slot].tokens, recomputed(prompts[slot], 6)) << slot;
}

TEST_F(WindowTest, APrefixIsReusedOnlyWhileTheRingHoldsItsWindow) {
  // 200 tokens end in page 6, so the ring starts at position 128: the window of position 167.
  for (const auto& [shared, reused] : {std::pair{167, 167}, {166, 0}, {20, 0}}) {
    Engine engine = make_engine(256);
    Tokens prompt = prompt_of(200, 3);
    generate(engine, {prompt, 1});
    prompt.resize(shared + 2);
    prompt[shared] = (prompt[shared] + 1) % RandomLlama::kVocab;
    EXPECT_EQ(engine.start(0, {prompt, 3}), reused);
    EXPECT_EQ(finish(engine)[0].tokens, recomputed(prompt, 3));
  }
}

TEST_F(WindowTest, OnlyTheGlobalLayerGrowsWithTheContext) {
  constexpr int64_t kLayerBytes = int64_t{RandomLlama::kContext} * 2 * RandomLlama::kHidden * sizeof(float);
  device().free_bytes = kLayerBytes * 11 / 10;
  const Engine engine = make_engine(RandomLlama::kContext);
  EXPECT_GT(device().free_bytes, 0);
  EXPECT_LT(device().free_bytes, kLayerBytes / 10);
}

}  // namespace
}  // namespace bitmill
