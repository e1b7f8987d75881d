// The Apple kernels in the checker. Their printed text is run by tests/python/test_metal.py.
#include "backends/sim/sim_device.h"
#include "ops/expect_cases.h"

namespace bitmill::selftest {
namespace {

TEST(AppleCases, Pass) { expect_cases_pass(*make_sim_device({.profile = "apple"}), Cost::tiny); }

// The number of cores decides into how many pieces a context is cut.
TEST(AppleCases, PassWithRandomShapesOnChipsOfAnySize) {
  for (const int cores : {1, 80}) {
    const auto device = make_sim_device({.profile = "apple", .seed = uint64_t(cores), .sm_count = cores});
    expect_pass(*device, draw_cases(60, cores, Cost::tiny));
  }
}

}  // namespace
}  // namespace bitmill::selftest
