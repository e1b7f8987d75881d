// The selftest itself: each way in which a back end can be wrong fails a case.
#include <gtest/gtest.h>

#include "backends/ref/ref_device.h"
#include "ops/altered_device.h"
#include "ops/ops.h"
#include "selftest/cases/matmul_case.h"

namespace bitmill::selftest {
namespace {

using Values = std::span<float>;

/// Why a matmul fails on a device that runs it through `run`; nothing if it passes.
std::string failure_of(const MatmulSpec& spec, const std::function<void(Device&, const Matmul&)>& run) {
  const std::unique_ptr<Device> ref = make_ref_device();
  AlteredDevice device(*ref, [&](const Op& op) { run(*ref, std::get<Matmul>(op)); });
  const Outcome outcome = run_case(device, matmul_case(spec));
  EXPECT_EQ(outcome.verdict, outcome.message.empty() ? Verdict::passed : Verdict::failed);
  return outcome.message;
}

void launch(Device& device, const Op& op) { device.run({&op, 1}, {}); }

/// The same, when the damage comes after a right result of 64 rows by 100, with a stride of 128.
std::string failure_after(const std::function<void(float* x, float* y)>& damage) {
  return failure_of({{"Q4_K", 64, 100, 256}, {.placement = Placement::strided}}, [&](Device& ref, const Matmul& op) {
    launch(ref, op);
    damage(static_cast<float*>(op.x.data), static_cast<float*>(op.y.data));
  });
}

// A device has one flag for faults, which a case beside it would take.
TEST(Selftest, ACaseThatFaultsHasTheDeviceToItself) {
  for (const char* word : {"fault", "out_of_range", "bad_"}) {
    for (const Case& test : find_cases(Cost::huge, word)) EXPECT_TRUE(test.exclusive) << test.name;
  }
}

TEST(Selftest, PassesWhatIsRight) {
  EXPECT_EQ(failure_after([](float*, float*) {}), "");
}

TEST(Selftest, SeesAWriteToAGuardAGapOrAnInput) {
  EXPECT_TRUE(failure_after([](float*, float* y) { y[-1] = 0; }).starts_with("a stray write at byte -4 "));
  EXPECT_TRUE(failure_after([](float*, float* y) { y[100] = 0; }).starts_with("a stray write at byte 400 "));
  EXPECT_TRUE(failure_after([](float*, float* y) { y[63 * 128 + 100] = 0; }).starts_with("a stray write"));
  EXPECT_TRUE(failure_after([](float* x, float*) { x[7] = 0; }).starts_with("a stray write"));
}

TEST(Selftest, SeesASmallErrorEverywhere) {
  const std::string failure = failure_after([](float*, float* y) {
    for (int row = 0; row < 64; ++row) {
      for (float& value : Values(y + 128 * row, 100)) value *= 1.00002F;
    }
  });
  EXPECT_TRUE(failure.starts_with("y has an error of 2.0")) << failure;
}

TEST(Selftest, SeesOneWrongValueThatTheWholeWouldHide) {
  EXPECT_TRUE(failure_after([](float*, float* y) { y[128 + 5] += 6e-4F; }).starts_with("y[1][5] is "));
}

TEST(Selftest, SeesARowLeftUnwritten) {
  const std::string failure = failure_of({{"Q8_0", 9, 32, 64}}, [](Device& ref, Matmul op) {
    op.x.rows = op.y.rows = 8;
    launch(ref, op);
  });
  EXPECT_TRUE(failure.starts_with("y[8][0] is ")) << failure;
}

TEST(Selftest, SeesAFaultThatIsNotReported) {
  const MatmulSpec spec{{"Q8_0", 9, 32, 64}, {.experts = {Routing::out_of_range, 4, 2}}};
  const std::string failure = failure_of(spec, [](Device& ref, const Matmul& op) {
    launch(ref, op);
    EXPECT_THROW(ref.synchronize({}), Error);
  });
  EXPECT_EQ(failure, "an id out of range was not reported");
}

TEST(Selftest, HasEveryFormatInAMatmulAndALookup) {
  std::string names;
  for (const Case& test : find_cases(Cost::tiny)) names += test.name + "\n";
  for (const Format& format : typical_formats()) {
    for (const std::string op : {"matmul/", "embed/"}) {
      EXPECT_NE(names.find(op + format.name + "/"), std::string::npos) << op << format.name;
    }
  }
}

}  // namespace
}  // namespace bitmill::selftest
