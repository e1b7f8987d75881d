// The device on several threads. ThreadSanitizer runs these too.
#include <gtest/gtest.h>

#include "backends/cpu/cpu_device.h"
#include "cpu/same_bits.h"
#include "ops/expect_cases.h"
#include "selftest/rig.h"

namespace bitmill {
namespace {

using selftest::Cost;
using selftest::Observation;

std::vector<Observation> observe(Device& device, const selftest::Case& test) {
  selftest::Rig rig(device, selftest::Rig::Role::tested, 1);
  test.body(rig);
  return rig.finish();
}

void expect_same_bits_on_one_and_five(Cost cost) {
  const auto alone = make_cpu_device({.threads = 1}), crowd = make_cpu_device({.threads = 5});
  for (const selftest::Case& test : selftest::find_cases(cost)) {
    if (test.cost != cost) continue;
    const std::vector<Observation> a = observe(*alone, test), b = observe(*crowd, test);
    for (size_t i = 0; i < a.size(); ++i) EXPECT_TRUE(same_bits(a[i].values, b.at(i).values)) << test.name;
  }
}

TEST(Threads, DoNotChangeABitOfTheTinyCases) { expect_same_bits_on_one_and_five(Cost::tiny); }

TEST(Threads, DoNotChangeABitOfTheOrdinaryCases) { expect_same_bits_on_one_and_five(Cost::ordinary); }

TEST(Threads, OfTheCallerMayShareADevice) {
  selftest::expect_cases_pass(*make_cpu_device({.threads = 2}), Cost::tiny, "Q4_K", 4);
}

}  // namespace
}  // namespace bitmill
