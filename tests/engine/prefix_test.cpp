// What a request finds in the cache, for each kind of layer.
#include "engine/engine_fixture.h"

namespace bitmill {
namespace {

TEST_F(EngineTest, ALoneSequenceKeepsItsPrefixToTheTokenAndNothingElse) {
  Engine engine = make_engine();
  const Tokens prompt = prompt_of(70, 6);
  const RequestId id = engine.submit({prompt, 50});
  for (int i = 0; i < 7; ++i) engine.step();
  engine.cancel(id);
  EXPECT_EQ(reused(engine, prompt), 69);
  EXPECT_EQ(reused(engine, branch_of(prompt, 35, 20)), 35);
  EXPECT_EQ(reused(engine, branch_of(prompt, 0, 5)), 0);
  EXPECT_EQ(engine.stats().pages_cached, 1);
}

TEST_F(EngineTest, ABranchSharesWholePagesAndLeavesTheOtherBranchCached) {
  Engine engine = make_engine(128, 2);
  const Tokens first = prompt_of(100, 1);
  EXPECT_EQ(reused(engine, first), 0);
  EXPECT_EQ(reused(engine, branch_of(first, 60, 30)), 32);
  EXPECT_EQ(reused(engine, first), 99);
}

TEST_F(EngineTest, TheSameTokensAfterAnotherPrefixAreNoHit) {
  Engine engine = make_engine(128, 2);
  const Tokens tail = prompt_of(40, 3);
  generate(engine, {joined(prompt_of(32, 1), tail), 1});
  generate(engine, {prompt_of(33, 2), 1});
  EXPECT_EQ(reused(engine, joined(prompt_of(32, 2), tail)), 32);
}

TEST_F(EngineTest, TheLeastRecentlyUsedPrefixGoesFirstFromItsEnd) {
  Engine engine = make_engine(128, 2, 7 * kPageTokens);
  const std::vector<Tokens> prompts{prompt_of(80, 1), prompt_of(80, 2), prompt_of(80, 3)};
  for (const int i : {0, 1, 0, 2}) generate(engine, {prompts[i], 1});
  EXPECT_EQ(engine.cached_tokens({.prompt = prompts[0]}), 79);
  EXPECT_EQ(engine.cached_tokens({.prompt = prompts[1]}), 32);
  EXPECT_EQ(engine.cached_tokens({.prompt = prompts[2]}), 79);
}

class EveryKind : public EngineTest, public testing::WithParamInterface<Architecture> {
 protected:
  EveryKind() : EngineTest(GetParam()) {}
};
INSTANTIATE_TEST_SUITE_P(Prefix, EveryKind, testing::Values(kDense, kWindowed, kRecurrent, kOnlyRecurrent),
                         [](const auto& test) { return test.param.name; });

TEST_P(EveryKind, RequestsThatArriveTogetherComputeTheirPromptOnce) {
  Engine engine = make_engine(256, 4);
  const Tokens prompt = prompt_of(140, 1);
  for (int i = 0; i < 4; ++i) engine.submit({prompt, 5});
  const Tokens expected = recomputed(prompt, 5);
  for (const auto& [id, answer] : finish(engine)) {
    EXPECT_EQ(answer.tokens, expected);
    EXPECT_GE(answer.cached, id == 1 ? 0 : 128);
  }
}

TEST_P(EveryKind, TheNextTurnReusesTheAnswerAndAnEditedOneMostOfThePrompt) {
  Engine engine = make_engine(256, 2);
  const Tokens prompt = prompt_of(110, 2);
  const Tokens text = joined(prompt, generate(engine, {prompt, 30}).tokens);
  EXPECT_EQ(reused(engine, branch_of(text, 140, 10)), 139);
  EXPECT_EQ(reused(engine, branch_of(text, 107, 10)), GetParam().recurrent ? 102 : 96);
}

TEST_P(EveryKind, ScopesShareNothingWhetherRequestsComeTogetherOrInTurn) {
  for (const int64_t length : {20, 100}) {
    Engine engine = make_engine(256, 4);
    const auto submit = [&](const char* scope) {
      engine.submit({.prompt = prompt_of(length, 1), .cache_scope = scope});
    };
    for (const char* scope : {"a", "ab"}) submit(scope);
    Answers answers = finish(engine);
    for (const char* scope : {"", "b", "a"}) submit(scope);
    for (const auto& [id, answer] : finish(engine, answers)) EXPECT_EQ(answer.cached > 0, id == 5) << id;
  }
}

TEST_P(EveryKind, ScoringInChunksEqualsScoringAtOnce) {
  Engine engine = make_engine(256);
  const Tokens text = prompt_of(150, 3);
  std::vector<float> last;
  engine.score(text, 7, [&](int64_t, std::span<const float> logits) {
    last.assign(logits.end() - RandomLlama::kVocab, logits.end());
  });
  EXPECT_EQ(last, last_logits(text));
  EXPECT_EQ(engine.stats().pages_in_use, 0);
}

class RecurrentTest : public EngineTest {
 protected:
  RecurrentTest() : EngineTest(kRecurrent) {}

  /// Eight conversations take turns on four slots. As in a real template, the history has neither the end of the last
  /// prompt nor the answer as it was drawn. All that came before must be reused, and give the right answer.
  void expect_conversations_to_be_kept(int64_t first_length) {
    Engine engine = make_engine(512, 4, 4096);
    std::vector<Tokens> histories(8);
    uint32_t seed = 0;
    for (int turn = 0; turn < 4; ++turn) {
      std::map<RequestId, std::pair<Tokens, int64_t>> expected;  // the prompt, and what is cached of it
      for (Tokens& history : histories) {
        const int64_t kept = std::ssize(history);
        history = joined(history, prompt_of(turn == 0 ? first_length + seed % 8 : 9, seed));
        const Tokens prompt = joined(history, {1, 2, 3, 4});
        expected[engine.submit({.prompt = prompt, .max_tokens = 3, .stable_tokens = history.size()})] = {prompt, kept};
        ++seed;
      }
      for (const auto& [id, answer] : finish(engine)) {
        EXPECT_EQ(answer.cached, expected[id].second) << "request " << id;
        EXPECT_TRUE(turn != 3 || answer.tokens == recomputed(expected[id].first, 3)) << "request " << id;
      }
    }
  }
};

TEST_F(RecurrentTest, AStateIsKeptWhereTwoPromptsPartForTheThird) {
  Engine engine = make_engine(256, 2);
  const Tokens first = prompt_of(200, 1);
  generate(engine, {first, 1});
  EXPECT_EQ(reused(engine, branch_of(first, 100, 50)), 0);
  EXPECT_EQ(reused(engine, branch_of(first, 101, 50)), 96);
}

TEST_F(RecurrentTest, MoreConversationsThanSlotsKeepTheirHistories) {
  device().asynchronous = false;
  expect_conversations_to_be_kept(26);
}

TEST_F(RecurrentTest, StatesThatTheDeviceHasNoRoomForAreKeptOnTheHost) {
  model_.network().states.push_back(1 << 16);
  device().free_bytes = 14 << 20;  // 13 states of a quarter of a MiB, where the conversations use 24
  expect_conversations_to_be_kept(150);
}

TEST_F(RecurrentTest, AStateWithinAPageServesAnyNumberOfLaterPrompts) {
  Engine engine = make_engine(256, 2);
  const Tokens first = prompt_of(100, 1);
  generate(engine, {.prompt = first, .stable_tokens = 60});
  for (const int64_t shared : {60, 70, 61, 99}) EXPECT_GE(reused(engine, branch_of(first, shared, 5)), 60);
  EXPECT_EQ(engine.cached_tokens({.prompt = branch_of(first, 59, 5)}), 0);
}

TEST_F(RecurrentTest, StatesCountAgainstTheFreeMemory) {
  device().free_bytes = 8 << 20;  // three states of 3 KiB for each slot would be more
  const Engine engine = make_engine(32, 1024);
  EXPECT_GT(device().free_bytes, 0);
}

/// With steps of 16 rows, a lone sequence has three window pages.
class WindowTest : public EngineTest {
 protected:
  WindowTest() : EngineTest(kWindowed) {}
};

TEST_F(WindowTest, SequencesKeepTheirAnswersAsTheirWindowsSlide) {
  const std::vector<Tokens> prompts{prompt_of(93, 1), prompt_of(205, 2)};
  Engine engine = make_engine(256, 2, 320);
  for (const Tokens& prompt : prompts) engine.submit({prompt, 6});
  for (const auto& [id, answer] : finish(engine)) EXPECT_EQ(answer.tokens, recomputed(prompts[id - 1], 6)) << id;
}

TEST_F(WindowTest, APrefixIsReusedOnlyWhileItsWindowIsThere) {
  // 200 tokens end in page 6, so what is left starts at position 128: the window of position 167.
  for (const auto& [shared, expected] : {std::pair{167, 167}, {166, 0}, {20, 0}}) {
    Engine engine = make_engine(256);
    const Tokens prompt = prompt_of(200, 3);
    generate(engine, {prompt, 1});
    EXPECT_EQ(reused(engine, branch_of(prompt, shared, 2)), expected);
  }
}

TEST_F(WindowTest, ALongPromptDoesNotFlushTheWindowsOfOthers) {
  Engine engine = make_engine(1024, 2);
  const Tokens waiting = prompt_of(100, 1);
  generate(engine, {waiting, 1});
  generate(engine, {prompt_of(900, 2), 1});
  EXPECT_EQ(reused(engine, waiting), 99);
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
