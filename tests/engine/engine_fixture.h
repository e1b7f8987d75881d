// An engine on the reference device, and what its answers should be.
#pragma once

#include <gtest/gtest.h>

#include "engine/test_model.h"

namespace bitmill {

class EngineTest : public testing::Test {
 protected:
  explicit EngineTest(const Architecture& architecture = kDense) : model_(device_, architecture) {}

  WatchedDevice::State& device() { return device_.state(); }
  Engine make_engine(int64_t context = 128, int64_t slots = 1, int64_t cache_tokens = 0) {
    return model_.engine({context, slots, cache_tokens});
  }

  /// From one step over the whole text, and so with no window pages and no stored state.
  std::vector<float> last_logits(const Tokens& text) {
    const int64_t step_rows = std::exchange(device().step_rows, 512);
    Engine engine = make_engine(512);
    device().step_rows = step_rows;
    std::vector<float> last;
    engine.score(text, INT64_MAX, [&](int64_t, std::span<const float> logits) {
      last.assign(logits.end() - RandomLlama::kVocab, logits.end());
    });
    return last;
  }

  /// The greedy answer.
  Tokens recomputed(Tokens text, int count) {
    for (int i = 0; i < count; ++i) {
      const std::vector<float> logits = last_logits(text);
      text.push_back(static_cast<int32_t>(std::ranges::max_element(logits) - logits.begin()));
    }
    return {text.end() - count, text.end()};
  }

  /// Checks the answer, and returns how much of the prompt was cached.
  int64_t reused(Engine& engine, const Tokens& prompt, int count = 3) {
    const Answer answer = generate(engine, {prompt, count});
    EXPECT_EQ(answer.tokens, recomputed(prompt, count));
    return answer.cached;
  }

  WatchedDevice device_;
  TestModel model_;
};

}  // namespace bitmill
