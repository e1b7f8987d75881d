// However requests are batched, chunked or queued ahead, each gets the tokens that it would get alone.
#include <set>

#include "engine/engine_fixture.h"

namespace bitmill {
namespace {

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
  for (const Request& request : requests) {
    engine.submit(request);
    step(engine, answers);
  }
  answers = finish(engine, answers);
  EXPECT_GT(std::ranges::count(device().steps, std::pair<int64_t, int64_t>(WatchedDevice::kStepRows, 1)), 0);
  for (RequestId id = 1; id <= 3; ++id) {
    Engine alone = make_engine();
    EXPECT_EQ(answers[id].tokens, generate(alone, requests[id - 1]).tokens) << id;
  }
}

TEST_F(EngineTest, AStepWithAPromptIsCompiledOnlyWhenItsShapeComesAgain) {
  Engine engine = make_engine();
  for (const int compiles : {0, 1, 0}) {
    device().log.clear();
    generate(engine, {prompt_of(9, engine.stats().steps), 1});
    EXPECT_EQ(std::ranges::count(device().log, 'C'), compiles);
  }
}

TEST_F(EngineTest, AfterWarmingUpMixedTrafficNeitherAllocatesNorCompiles) {
  Engine engine = make_engine(128, 4);
  engine.warm_up();
  device().log.clear();
  for (int i = 0; i < 4; ++i) engine.submit({prompt_of(3 + i, i), 3 + 2 * i, {.temperature = i == 2 ? 1.0F : 0.0F}});
  EXPECT_EQ(finish(engine).size(), 4);
  EXPECT_EQ(device().log.find_first_of("ACS"), std::string::npos) << device().log;
}

TEST_F(EngineTest, AFirstTokenDoesNotWaitForThePromptsBehindIt) {
  device().step_rows = 2048;
  Engine engine = make_engine(1024, 4);
  for (int i = 0; i < 2; ++i) engine.submit({prompt_of(500, i), 2});
  EXPECT_EQ(engine.step().size(), 1);
  EXPECT_EQ(device().steps, (std::vector<WatchedDevice::Shape>{{500, 0}, {501, 1}}));
}

TEST_F(EngineTest, ALongPromptTakesSmallerStepsWhileAnAnswerIsRunning) {
  device().step_rows = 512;
  Engine engine = make_engine(1024, 2);
  engine.submit({prompt_of(2, 1), 4});
  engine.step();
  device().steps.clear();
  engine.submit({prompt_of(800, 2), 1});
  finish(engine);
  EXPECT_EQ(device().steps, (std::vector<WatchedDevice::Shape>{{128, 1}, {128, 1}, {511, 0}, {35, 0}}));
}

TEST_F(EngineTest, RequestsBeyondTheSlotsWaitTheirTurn) {
  Engine engine = make_engine(64, 2);
  for (int i = 0; i < 5; ++i) engine.submit({prompt_of(4, i), 3});
  std::vector<RequestId> finished;
  while (engine.busy()) {
    for (const Drawn& drawn : engine.step()) {
      if (drawn.finish != Finish::not_yet) finished.push_back(drawn.request);
    }
    EXPECT_LE(engine.stats().running, 2);
  }
  EXPECT_EQ(finished, (std::vector<RequestId>{1, 2, 3, 4, 5}));
}

TEST_F(EngineTest, CancellingFreesPagesAtOnceWhetherQueuedInPrefillOrDecoding) {
  Engine engine = make_engine(256, 2);
  const RequestId decoding = engine.submit({prompt_of(5, 1), 100});
  const RequestId in_prefill = engine.submit({prompt_of(200, 2), 10});
  const RequestId queued = engine.submit({prompt_of(5, 3), 10});
  for (int i = 0; i < 3; ++i) engine.step();
  EXPECT_EQ(engine.stats().waiting, 1);
  engine.cancel(queued);
  EXPECT_EQ(engine.stats().waiting, 0);
  EXPECT_EQ(engine.stats().pages_in_use, 1 + 7);
  engine.cancel(in_prefill);
  EXPECT_EQ(engine.stats().pages_in_use, 1);
  engine.cancel(decoding);
  EXPECT_EQ(engine.stats().pages_in_use, 0);
  EXPECT_FALSE(engine.busy());
  EXPECT_TRUE(engine.step().empty());
}

TEST_F(EngineTest, AFullCachePreemptsTheNewestRequestWhichLaterGoesOn) {
  Engine engine = make_engine(128, 2, 128);
  const std::vector<Request> requests{{prompt_of(20, 1), 90}, {prompt_of(20, 2), 90, {.temperature = 1}}};
  for (const Request& request : requests) engine.submit(request);
  Answers answers = finish(engine);
  EXPECT_EQ(engine.stats().preemptions, 1);
  for (RequestId id = 1; id <= 2; ++id) {
    Engine alone = make_engine();
    EXPECT_EQ(answers[id].tokens, generate(alone, requests[id - 1]).tokens) << id;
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
  EXPECT_EQ(reused(engine, next, 6), std::ssize(next) - 5);
}

TEST_F(EngineTest, TheContextEndsAnAnswerAndRefusesAPromptThatFillsIt) {
  Engine engine = make_engine(32);
  const Answer answer = generate(engine, {prompt_of(29, 7), 50});
  EXPECT_EQ(answer.tokens.size(), 3);
  EXPECT_EQ(answer.finish, Finish::context_full);
  EXPECT_THROW(engine.submit({prompt_of(32, 7), 1}), Error);
}

TEST_F(EngineTest, BadRequestsAreRefusedAndQueueNothing) {
  Engine engine = make_engine();
  for (const Request& request : {Request{},
                                 {{RandomLlama::kVocab}},
                                 {{1}, 0},
                                 {.prompt = {1}, .logprobs = kMaxTopLogprobs + 1},
                                 {.prompt = {1}, .penalties = {.repetition = 0}},
                                 {.prompt = {1}, .penalties = {.presence = NAN}},
                                 {.prompt = {1}, .penalties = {.window = -1}},
                                 {.prompt = {1}, .prompt_logprobs = true},
                                 {.prompt = {1}, .rules = {.bad_words = {Tokens{}}}},
                                 {.prompt = {1}, .rules = {.sequence_bias = {{{RandomLlama::kVocab, 1}, 1}}}},
                                 {.prompt = {1}, .rules = {.sequence_bias = {{{1}, INFINITY}}}},
                                 {.prompt = {1}, .rules = {.no_repeat_ngram_size = -1}},
                                 {.prompt = {1}, .logit_bias = {{-1, 1}}},
                                 {.prompt = {1}, .logit_bias = {{1, INFINITY}}}}) {
    EXPECT_THROW(engine.submit(request), Error);
  }
  EXPECT_FALSE(engine.busy());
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
  engine.submit({prompt, 9});
  engine.step();
  device().broken = true;
  EXPECT_THROW(engine.step(), Error);
  device().broken = false;
  EXPECT_FALSE(engine.busy());
  EXPECT_EQ(generate(engine, {prompt, 4}).tokens, recomputed(prompt, 4));
}

}  // namespace
}  // namespace bitmill
