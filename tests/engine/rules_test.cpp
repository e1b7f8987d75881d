// Banned tokens, biased sequences and constraints, against their definitions.
#include <cmath>
#include <functional>
#include <set>

#include "engine/engine_fixture.h"

namespace bitmill {
namespace {

class RulesTest : public EngineTest {
 protected:
  using Rule = std::function<void(const Tokens& answer, std::vector<float>& logits)>;

  /// The request's answer must be the greedy one under `rule`, with or without guesses, and not the plain one.
  void expect_rule(Request request, const Rule& rule) {
    Tokens expected;
    while (expected.size() < plain_.size() &&
           (expected.empty() || std::ranges::count(request.end_tokens, expected.back()) == 0)) {
      std::vector<float> logits = last_logits(joined(prompt_, expected));
      rule(expected, logits);
      expected.push_back(static_cast<int32_t>(std::ranges::max_element(logits) - logits.begin()));
    }
    EXPECT_NE(expected, Tokens(plain_.begin(), plain_.begin() + std::ssize(expected)));
    request.prompt = prompt_;
    request.max_tokens = std::ssize(plain_);
    for (const int64_t guesses : {0, 3}) {
      if (request.constraint) request.constraint = std::make_shared<HashedConstraint>();
      Engine engine = model_.engine({.context = 128, .draft_tokens = guesses, .draft = &model_.network()});
      EXPECT_EQ(generate(engine, request).tokens, expected) << guesses << " guesses";
    }
  }

  Tokens prompt_ = prompt_of(20, 2);
  Tokens plain_ = recomputed(prompt_, 12);
};

TEST_F(RulesTest, SuppressedTokensMayOutnumberTheBiasesAndTheVocabulary) {
  Request request;
  for (int32_t token = 10; token < 5000; ++token) request.rules.suppress_tokens.push_back(token);
  expect_rule(request, [](const Tokens&, auto& logits) { logits.resize(10); });
}

TEST_F(RulesTest, TokensSuppressedAtTheBeginningComeLater) {
  const int32_t token = plain_[0];
  expect_rule({.logit_bias = {{token, 50}}, .rules = {.begin_suppress_tokens = {token}}},
              [&](const Tokens& answer, auto& logits) { logits[token] += answer.empty() ? -INFINITY : 50; });
}

TEST_F(RulesTest, AnEndTokenComesOnlyAfterMinTokens) {
  expect_rule({.end_tokens = {7}, .logit_bias = {{7, 50}}, .rules = {.min_tokens = 5}},
              [](const Tokens& answer, auto& logits) { logits[7] += answer.size() < 5 ? -INFINITY : 50; });
}

TEST_F(RulesTest, ABadWordMayStartInThePromptButIsNeverALoneEndToken) {
  expect_rule({.rules = {.bad_words = {{prompt_.back(), plain_[0]}}}}, [&](const Tokens& answer, auto& logits) {
    if (joined(prompt_, answer).back() == prompt_.back()) logits[plain_[0]] = -INFINITY;
  });
  expect_rule({.end_tokens = {7}, .logit_bias = {{7, 50}}, .rules = {.bad_words = {{7}}}},
              [](const Tokens&, auto& logits) { logits[7] += 50; });
}

TEST_F(RulesTest, ASequenceBiasComesBeforeTheRepetitionPenalty) {
  const int32_t token = prompt_[0];
  for (const float bias : {6.0F, 400.0F}) {  // only the larger one survives the penalty
    const Request request{.penalties = {.repetition = 40},
                          .rules = {.sequence_bias = {{{prompt_.back(), token}, bias}, {{plain_[1]}, -INFINITY}}}};
    expect_rule(request, [&](const Tokens& answer, auto& logits) {
      const Tokens text = joined(prompt_, answer);
      if (text.back() == prompt_.back()) logits[token] += bias;
      logits[plain_[1]] = -INFINITY;
      for (const int32_t seen : std::set(text.begin(), text.end())) logits[seen] *= logits[seen] > 0 ? 1 / 40.0F : 40;
    });
  }
}

TEST_F(RulesTest, NoNgramComesTwice) {
  for (const int64_t size : {1, 2, 3}) {
    const Request request{.logit_bias = {{1, 30}, {2, 20}}, .rules = {.no_repeat_ngram_size = size}};
    expect_rule(request, [&](const Tokens& answer, auto& logits) {
      logits[1] += 30;
      logits[2] += 20;
      const Tokens text = joined(prompt_, answer);
      for (int32_t token = 0; token < RandomLlama::kVocab; ++token) {
        const Tokens ngram = joined({text.end() - (size - 1), text.end()}, {token});
        if (!std::ranges::search(text, ngram).empty()) logits[token] = -INFINITY;
      }
    });
  }
}

TEST_F(RulesTest, AConstraintFollowsTheAnswerThroughWrongGuesses) {
  expect_rule({.constraint = std::make_shared<HashedConstraint>()}, [](const Tokens& answer, auto& logits) {
    for (int32_t token = 0; token < RandomLlama::kVocab; ++token) {
      if (!HashedConstraint::allows(answer, token)) logits[token] = -INFINITY;
    }
  });
}

TEST_F(RulesTest, BansThatLeaveNoTokenFailTheRequestUnlessAConstraintAllowsOne) {
  Engine engine = make_engine();
  engine.limit_vocabulary(5);
  Request request{.prompt = {0, 1}, .max_tokens = 9, .rules = {.no_repeat_ngram_size = 1}};
  const Answer answer = generate(engine, request);
  EXPECT_EQ(std::set(answer.tokens.begin(), answer.tokens.end()), (std::set{2, 3, 4}));
  EXPECT_EQ(answer.finish, Finish::no_token_left);
  request.constraint = std::make_shared<HashedConstraint>();
  EXPECT_EQ(generate(engine, request).finish, Finish::max_tokens);
}

TEST_F(RulesTest, ThatDependOnTheLastTokenDoNotKeepTheDeviceWaiting) {
  Engine engine = make_engine();
  generate(engine, {.prompt = {1}, .max_tokens = 2, .penalties = {.repetition = 1.1F}});
  device().log.clear();
  generate(engine, {.prompt = {2},
                    .max_tokens = 4,
                    .penalties = {.repetition = 1.1F},
                    .constraint = std::make_shared<HashedConstraint>()});
  // Each wait but the last has the next step's logits (UR) queued before it, and that step's draws (URB) after it.
  EXPECT_EQ(device().log, "URURBURWURBURWURBURWURBW");
}

}  // namespace
}  // namespace bitmill
