// Runs part of the case list inside a GoogleTest test. Any back end's tests may include this, and use `selftest`.
#pragma once

#include <gtest/gtest.h>

#include <string>

#include "selftest/selftest.h"

namespace bitmill::selftest {

inline void expect_cases_pass(Device& device, Cost largest, const std::string& filter = "", int threads = 1) {
  const std::vector<Case> cases = find_cases(largest, filter);
  ASSERT_FALSE(cases.empty()) << "no case matches " << filter;
  for (const Outcome& outcome : run_cases(device, cases, {.threads = threads})) {
    EXPECT_TRUE(outcome.verdict != Verdict::failed)
        << outcome.name << " on " << device.name() << ": " << outcome.message;
  }
}

}  // namespace bitmill::selftest
