#include "engine/drafter.h"

#include <algorithm>

#include "engine/scheduler.h"

namespace bitmill {
namespace {

constexpr int64_t kShortestNgram = 2;
constexpr int64_t kSureNgram = 4;      // a shorter one earns only as many guesses as it has tokens
constexpr int64_t kLongestNgram = 12;  // ends the search

class NgramDrafter final : public Drafter {
 public:
  [[nodiscard]] bool is_promising(std::span<const int32_t> text) const override {
    return longest_repeat(text).length >= kShortestNgram;
  }

  void guess(std::span<const Guess> guesses, int64_t /*candidates*/) override {
    for (const Guess& guess : guesses) {
      const auto [length, end] = longest_repeat(guess.text);
      if (length < kShortestNgram) continue;
      const std::span<const int32_t> sequel = guess.text.subspan(end);  // if it runs out, the text is periodic
      const int64_t count = length < kSureNgram ? std::min(length, guess.most) : guess.most;
      for (int64_t i = 0; i < count; ++i) guess.tokens->push_back(sequel[i % std::ssize(sequel)]);
    }
  }

 private:
  struct Repeat {
    int64_t length = 0;
    int64_t end = 0;
  };

  /// The latest of the longest earlier occurrences of the text's end. A scan costs far less than the step after it.
  static Repeat longest_repeat(std::span<const int32_t> text) {
    Repeat best;
    const int64_t size = std::ssize(text);
    for (int64_t end = size - 1; end > 0 && best.length < kLongestNgram; --end) {
      int64_t length = 0;
      while (length < std::min(end, kLongestNgram) && text[end - 1 - length] == text[size - 1 - length]) ++length;
      if (length > best.length) best = {length, end};
    }
    return best;
  }
};

/// Each guess is a short request to a scheduler of its own, whose prefix cache drops what was refused. It draws with
/// the request's seed, and so with the same noise as the model: where the two agree on the odds, they draw alike.
class ModelDrafter final : public Drafter {
 public:
  ModelDrafter(Device& device, const Network& network, const NetworkPlan& plan, KvType kv_type)
      : vocab_(network.vocab), scheduler_(device, network, plan, {.kv_type = kv_type}, nullptr) {}

  [[nodiscard]] bool is_promising(std::span<const int32_t> /*text*/) const override { return true; }

  void guess(std::span<const Guess> guesses, int64_t candidates) override {
    scheduler_.limit_vocabulary(candidates);
    std::map<RequestId, std::vector<int32_t>*> answers;
    for (const Guess& guess : guesses) {
      if (std::ranges::max(guess.text) >= vocab_) continue;  // the two may pad their vocabularies differently
      Request request{{guess.text.begin(), guess.text.end()}, guess.most, guess.sampling};
      request.cache_scope = guess.scope;
      answers[scheduler_.submit(std::move(request))] = guess.tokens;
    }
    while (scheduler_.busy()) {
      for (const Drawn& drawn : scheduler_.step()) {
        if (!drawn.failed()) answers.at(drawn.request)->push_back(drawn.token);
      }
    }
  }

  void warm_up(int64_t candidates) override {
    scheduler_.limit_vocabulary(candidates);
    scheduler_.warm_up();
  }

 private:
  int64_t vocab_;
  Scheduler scheduler_;
};

}  // namespace

std::unique_ptr<Drafter> make_ngram_drafter() { return std::make_unique<NgramDrafter>(); }

std::unique_ptr<Drafter> make_model_drafter(Device& device, const Network& network, const NetworkPlan& plan,
                                            KvType kv_type) {
  return std::make_unique<ModelDrafter>(device, network, plan, kv_type);
}

}  // namespace bitmill
