// With `deterministic`, a request's tokens and logprobs are the same to the bit on each real back end.
#include <gtest/gtest.h>

#include "backends/cpu/cpu_device.h"
#include "backends/sim/sim_device.h"
#include "engine/test_model.h"
#include "quant/encode.h"

namespace bitmill {
namespace {

void expect_same_bits(std::unique_ptr<Device> inner, const Architecture& architecture, const char* format,
                      int64_t prompt_tokens) {
  WatchedDevice device(std::move(inner));
  const TestModel model(device, architecture, format != nullptr ? &parse_format(format) : nullptr);
  const Request request{
      .prompt = prompt_of(prompt_tokens, 1), .max_tokens = 3, .sampling = {.temperature = 1, .seed = 4}, .logprobs = 5};
  const EngineOptions options{.context = 1024, .slots = 32, .cache_tokens = 4096, .deterministic = true};
  device.state().step_rows = 1024;
  Engine alone = model.engine(options);
  const Answer expected = generate(alone, request);

  const Answer cached = generate(alone, request);
  EXPECT_GT(cached.cached, 0);
  EXPECT_TRUE(cached.logprobs == expected.logprobs) << "with a cached prefix";

  device.state().step_rows = 37;
  Engine crowded = model.engine(options);
  const RequestId last_other = 31;
  for (RequestId id = 1; id <= last_other; ++id) crowded.submit({prompt_of(1, id), prompt_tokens / 6 + 8});
  crowded.submit(request);
  Answers answers;
  while (answers[last_other + 1].finish == Finish::not_yet) step(crowded, answers);
  EXPECT_EQ(crowded.stats().running, 31);
  EXPECT_TRUE(answers[last_other + 1].logprobs == expected.logprobs) << "in chunks, among 31 others";
}

// From 16 pages up, attention would otherwise split a lone sequence's context.
TEST(Deterministic, OnEachLevelOfTheCpu) {
  for (const std::string& level : cpu_levels()) {
    for (const char* format : std::initializer_list<const char*>{nullptr, "Q4_0"}) {
      SCOPED_TRACE(level + " " + (format != nullptr ? format : "f32"));
      expect_same_bits(make_cpu_device({.threads = 1, .level = level}), kWindowedRecurrent, format, 530);
    }
  }
}

TEST(Deterministic, OnTheReference) { expect_same_bits(make_ref_device(), kWindowedRecurrent, nullptr, 50); }

TEST(Deterministic, OnTheGpuKernels) { expect_same_bits(make_sim_device({}), kDense, "Q8_0", 36); }

}  // namespace
}  // namespace bitmill
