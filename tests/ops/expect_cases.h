// Runs part of the case list inside a GoogleTest test. Any back end's tests may include this, and use `selftest`.
#pragma once

#include <gtest/gtest.h>

#include <string>

#include "selftest/selftest.h"

namespace bitmill::selftest {

/// A case that the machine has too little memory for marks the test as skipped.
inline void expect_pass(Device& device, std::span<const Case> cases, int threads = 1) {
  ASSERT_FALSE(cases.empty());
  std::string skipped;
  for (const Outcome& outcome : run_cases(device, cases, {.threads = threads})) {
    EXPECT_TRUE(outcome.verdict != Verdict::failed)
        << outcome.name << " on " << device.name() << ": " << outcome.message;
    if (outcome.verdict == Verdict::skipped) skipped += outcome.name + ": " + outcome.message + "\n";
  }
  if (!skipped.empty()) GTEST_SKIP() << skipped;
}

inline void expect_cases_pass(Device& device, Cost largest, const std::string& filter = "", int threads = 1) {
  expect_pass(device, find_cases(largest, filter), threads);
}

}  // namespace bitmill::selftest
