// Random traffic on a cache that is far too small. With `deterministic`, every token and logprob must be, to the bit,
// what the request gets alone.
#include <gtest/gtest.h>

#include <set>

#include "backends/cpu/cpu_device.h"
#include "engine/test_model.h"

namespace bitmill {
namespace {

constexpr int64_t kContext = 256;
constexpr int kRequests = 120;

class Traffic {
 public:
  explicit Traffic(uint32_t seed) : random_(seed) {}

  bool one_in(int n) { return below(n) == 0; }
  int64_t below(int64_t n) { return static_cast<int64_t>(random_() % n); }
  void remember(Tokens text) { texts_.push_back(std::move(text)); }

  /// Most prompts repeat, continue or branch off an earlier text.
  Request next() {
    Request request{.max_tokens = 1 + below(70)};
    const Tokens& earlier = texts_[texts_.size() - 1 - below(std::min<int64_t>(std::ssize(texts_), 6))];
    const int64_t shared = one_in(2) ? std::ssize(earlier) : below(std::ssize(earlier));
    request.prompt = one_in(5) ? earlier : branch_of(earlier, shared, 1 + below(60));
    if (std::ssize(request.prompt) >= kContext || one_in(8)) request.prompt = prompt_of(1 + below(150), random_());
    remember(request.prompt);
    if (one_in(2)) request.sampling = {.temperature = 0.7F, .top_k = one_in(2) ? 5 : 0, .seed = random_()};
    if (one_in(3)) request.end_tokens = prompt_of(2, random_());
    if (!one_in(3)) request.logprobs = below(4);
    if (one_in(6)) request.penalties = {1.1F, 0.05F, 0.2F};
    if (one_in(3)) request.logit_bias = {{1, 9}, {2, 8}};  // makes the text repeat itself, for n-grams
    if (one_in(8))
      request.rules = {.min_tokens = below(9), .bad_words = {{1, 1, 2}}, .no_repeat_ngram_size = below(2) * 4};
    if (one_in(8)) request.constraint = std::make_shared<HashedConstraint>();
    if (one_in(10)) request.prompt_logprobs = request.logprobs.has_value();
    if (one_in(10)) request.cache_scope = "other";
    if (one_in(3)) request.stable_tokens = below(std::ssize(request.prompt) + 1);
    if (one_in(4) && request.prompt.size() >= 8) request.embeddings = {image()};
    return request;
  }

 private:
  /// One of two, in rows and columns, so that the text after it has positions that are not its slots.
  EmbeddingSpan image() {
    return {4,
            std::vector<float>(size_t{4} * RandomLlama::kHidden, one_in(2) ? 0.2F : -0.2F),
            {0, 0, 0, 0, 0, 0, 1, 1, 0, 1, 0, 1}};
  }

  std::mt19937 random_;
  std::vector<Tokens> texts_{prompt_of(100, 0)};
};

enum class Guesses { none, ngrams, model, automatic, head, block, automatic_head };

class Soak : public testing::TestWithParam<std::tuple<Architecture, Guesses>> {};

std::string soak_name(const testing::TestParamInfo<Soak::ParamType>& test) {
  constexpr std::array kNames{"", "_ngrams", "_draft", "_auto", "_head", "_block", "_auto_head"};
  return std::string(std::get<0>(test.param).name) + kNames.at(static_cast<size_t>(std::get<1>(test.param)));
}

INSTANTIATE_TEST_SUITE_P(Engine, Soak,
                         testing::Combine(testing::Values(kDense, kWindowed, kRecurrent, kWindowedRecurrent,
                                                          kOnlyRecurrent),
                                          testing::Values(Guesses::none, Guesses::ngrams, Guesses::model,
                                                          Guesses::automatic, Guesses::head)),
                         soak_name);

INSTANTIATE_TEST_SUITE_P(Heads, Soak,
                         testing::Combine(testing::Values(kWindowedRecurrent),
                                          testing::Values(Guesses::block, Guesses::automatic_head)),
                         soak_name);

/// Returns the engine's counts.
EngineStats soak(const Architecture& architecture, Guesses guesses, int64_t slots, uint32_t seed,
                 bool few_states = false) {
  WatchedDevice device(make_cpu_device({.threads = 1}));
  device.state().asynchronous = seed % 4 != 0;
  TestModel model(device, architecture);
  if (guesses == Guesses::head || guesses == Guesses::automatic_head) model.add_draft_head();
  if (guesses == Guesses::block) model.add_block_head();
  if (guesses == Guesses::automatic_head) model.deepen(40);  // it then guesses at times, and rests at others
  const bool is_auto = guesses == Guesses::automatic || guesses == Guesses::automatic_head;
  if (few_states) model.network().states.push_back(1 << 14);
  Architecture similar = architecture;  // so that it is often right, but not always
  similar.window = architecture.window > 0 ? 0 : 24;
  similar.attends = true;
  const TestModel draft(device, similar);
  if (few_states) device.state().free_bytes = 3 << 20;  // for about 10 of them, and the rest on the host
  Engine engine = model.engine({.context = kContext,
                                .slots = slots,
                                .cache_tokens = slots > 1 ? kContext * 5 / 4 : 0,
                                .deterministic = true,
                                .draft_tokens = guesses == Guesses::none ? 0
                                                : is_auto                ? kAutoDraftTokens
                                                                         : 4,
                                .draft = guesses == Guesses::model ? &draft.network() : nullptr});
  Traffic traffic(seed);
  std::map<RequestId, Request> requests;
  std::map<RequestId, size_t> cancelled;  // with the tokens that they had by then
  std::set<RequestId> open;
  Answers answers;
  while (requests.size() < kRequests || engine.busy()) {
    if (requests.size() < kRequests && std::ssize(open) < 2 * slots && traffic.one_in(3)) {
      const Request request = traffic.next();
      open.insert(requests.emplace(engine.submit(request), request).first->first);
    }
    if (!open.empty() && traffic.one_in(70)) {
      const RequestId id = *std::next(open.begin(), traffic.below(std::ssize(open)));
      engine.cancel(id);
      cancelled[id] = answers[id].tokens.size();
      open.erase(id);
    }
    step(engine, answers);
    std::erase_if(open, [&](RequestId id) {
      if (answers[id].finish == Finish::not_yet) return false;
      traffic.remember(joined(requests[id].prompt, answers[id].tokens));
      return true;
    });
    EXPECT_EQ(engine.stats().waiting + engine.stats().running, std::ssize(open));
  }
  EXPECT_EQ(engine.stats().pages_in_use, 0);

  device.state().step_rows = kContext;
  device.state().free_bytes = 1 << 30;
  for (auto& [id, request] : requests) {
    if (request.constraint) request.constraint = std::make_shared<HashedConstraint>();
    Engine alone = model.engine({.context = kContext, .deterministic = true});
    Answer expected = generate(alone, request);
    const Answer& answer = answers[id];
    if (cancelled.contains(id)) {
      expected.tokens.resize(cancelled[id]);
      expected.logprobs.resize(answer.logprobs.size());
      expected.finish = Finish::not_yet;
    }
    EXPECT_EQ(answer.tokens, expected.tokens) << "request " << id << " of seed " << seed;
    EXPECT_TRUE(answer.logprobs == expected.logprobs) << "request " << id << " of seed " << seed;
    EXPECT_EQ(answer.finish, expected.finish);
  }
  return engine.stats();
}

// `--gtest_shuffle --gtest_repeat=N` tries other seeds.
uint32_t seed() { return GTEST_FLAG_GET(shuffle) ? testing::UnitTest::GetInstance()->random_seed() : 1; }

TEST_P(Soak, ManyAtOnceGetWhatEachGetsAlone) {
  const auto [architecture, guesses] = GetParam();
  const EngineStats stats = soak(architecture, guesses, 6, seed());
  EXPECT_GT(stats.preemptions, 0);
  EXPECT_GT(stats.cached_tokens, 0);
  EXPECT_EQ(stats.accepted_tokens > 0, guesses != Guesses::none);
  EXPECT_EQ(stats.accepted_tokens < stats.drafted_tokens, guesses != Guesses::none);
}

TEST(SoakWithFewStates, ManyAtOnceGetWhatEachGetsAlone) {
  EXPECT_GT(soak(kRecurrent, Guesses::none, 6, seed(), true).cached_tokens, 0);
  EXPECT_GT(soak(kWindowedRecurrent, Guesses::ngrams, 6, seed() + 1, true).cached_tokens, 0);
  EXPECT_GT(soak(kWindowedRecurrent, Guesses::head, 6, seed() + 2, true).accepted_tokens, 0);
}

TEST_P(Soak, OneAfterAnotherGetWhatEachGetsAlone) {
  const auto [architecture, guesses] = GetParam();
  EXPECT_GT(soak(architecture, guesses, 1, seed() + 3).cached_tokens, 0);
}

}  // namespace
}  // namespace bitmill
