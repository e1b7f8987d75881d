// How the engine divides a device's memory.
#include <sys/resource.h>

#include <fstream>

#include "backends/cpu/cpu_device.h"
#include "engine/engine_fixture.h"
#include "engine/memory_plan.h"

namespace bitmill {
namespace {

TEST_F(EngineTest, OnlyAContextThatNobodyAskedForIsCutToTheFreeMemory) {
  device().free_bytes = 4 << 20;
  EXPECT_THROW(make_engine(RandomLlama::kContext), Error);
  const Engine engine = make_engine(0);
  EXPECT_GE(engine.context(), 1024);
  EXPECT_GT(device().free_bytes, 1 << 20);
}

TEST_F(EngineTest, OnlyACacheThatNobodyAskedForIsCutToTheFreeMemoryAndMoreSoOnAHost) {
  device().free_bytes = 64 << 20;
  EXPECT_THROW(make_engine(8192, 64, 8192 * 64), Error);
  EXPECT_THROW(make_engine(8192, 64, 4096), Error);
  const int64_t on_gpu = make_engine(8192, 64).cache_tokens();
  EXPECT_GT(on_gpu, 8192 * 4);
  EXPECT_LT(on_gpu, 8192 * 16);
  device().asynchronous = false;
  EXPECT_NEAR(make_engine(8192, 64).cache_tokens(), static_cast<double>(on_gpu) / 4, kPageTokens);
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
  device().free_bytes = 1520 << 20;  // the cache takes 512, and the back end twice the activations
  EXPECT_EQ(make_engine(1 << 20).context(), 1 << 20);
}

TEST_F(EngineTest, AnIntegratedGpuLeavesMostOfTheMemoryToTheSystem) {
  device().integrated = true;
  device().free_bytes = int64_t{4} << 30;
  const Engine engine = make_engine(0, 256);
  EXPECT_EQ(engine.context(), RandomLlama::kContext);
  EXPECT_NEAR(static_cast<double>(device().free_bytes) / (1 << 30), 3, 0.01);
}

TEST_F(EngineTest, TheCacheMayBeLargerThanTheLongestBuffer) {
  device().largest_buffer = 8 << 20;  // 32,768 tokens of one layer
  const Engine engine = make_engine(0, 4);
  EXPECT_EQ(engine.context(), 32768);
  EXPECT_EQ(engine.cache_tokens(), 32768);
}

TEST_F(EngineTest, SlotsThatNobodyAskedForFollowTheMemoryAndTheKindOfDevice) {
  EXPECT_EQ(make_engine(2048, 0).slots(), 256);
  device().integrated = true;
  EXPECT_EQ(make_engine(2048, 0).slots(), 32);
  device().asynchronous = false;
  EXPECT_EQ(make_engine(2048, 0).slots(), 32);
  device() = {.free_bytes = 24 << 20};  // half of it is for 24,576 tokens
  EXPECT_EQ(make_engine(2048, 0).slots(), 16);
  device().free_bytes = 3 << 20;
  EXPECT_EQ(make_engine(2048, 0).slots(), 4);
}

TEST_F(EngineTest, TheLogitsOfManySlotsDoNotShortenTheStepsOfOnePrompt) {
  model_.network().vocab = 1 << 18;
  device().step_rows = 2048;
  const StepLimits limits = plan_memory(device_, model_.network(), {.slots = 0}).model.limits;
  EXPECT_EQ(limits.sequences, 256);
  EXPECT_EQ(limits.rows, 2048);
}

#if defined(__linux__) && !defined(BITMILL_SANITIZED)
TEST(EngineDeathTest, DefaultSizesRespectTheLimitsOnAddressSpaceAndData) {
  const auto device = make_cpu_device({.threads = 1});
  TestModel model(*device, kDense);
  model.network().context = 1 << 22;  // 1 GiB of cache
  const auto run_within = [&](auto resource, const std::string& key) {
    std::ifstream status("/proc/self/status");
    for (std::string word; status >> word && word != key;) {
    }
    rlim_t kilobytes = 0;
    status >> kilobytes;
    const rlimit limit{kilobytes * 1024 + (256 << 20), RLIM_INFINITY};
    setrlimit(resource, &limit);
    Engine engine = model.engine({.slots = 0});
    _exit(generate(engine, {{1}, 2}).tokens.size() == 2 && engine.context() > 1 << 18 ? 0 : 1);
  };
  EXPECT_EXIT(run_within(RLIMIT_AS, "VmSize:"), testing::ExitedWithCode(0), "");
  EXPECT_EXIT(run_within(RLIMIT_DATA, "VmData:"), testing::ExitedWithCode(0), "");
}
#endif

}  // namespace
}  // namespace bitmill
