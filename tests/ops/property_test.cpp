// Whatever a generator draws passes. A failure is shrunk to a simple case; RC_PARAMS="seed=N max_success=M" draws
// others.
#include <rapidcheck.h>

#include <cstdlib>

#include "ops/on_device.h"
#include "selftest/selftest.h"

namespace bitmill::selftest {
namespace {

using Drawn = OnDevice;
INSTANTIATE_TEST_SUITE_P(On, Drawn, OnDevice::all(), OnDevice::label);

TEST_P(Drawn, CasesPass) {
  setenv("RC_PARAMS", "seed=1 max_success=60", 0);
  for (const Generator& generator : generators()) {
    EXPECT_TRUE(rc::check(generator.name, [&] {
      Chooser choose([](int64_t end) { return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange<int64_t>(0, end)); });
      const Case test = generator.draw(choose);
      RC_PRE(test.cost == Cost::tiny || is("cuda"));
      const Outcome outcome = run_case(device(), test);
      if (outcome.verdict != Verdict::passed) RC_FAIL(test.name + ": " + outcome.message);
    }));
  }
}

}  // namespace
}  // namespace bitmill::selftest
