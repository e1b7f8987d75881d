// The GPU on which these tests run.
#pragma once

#include <string>

#include "base/environment.h"

namespace bitmill {

/// `sim`, or on a machine with a GPU what BITMILL_TEST_CARD names.
inline std::string test_card() {
  const std::string named = environment({"BITMILL_TEST_CARD"});
  return named.empty() ? "sim" : named;
}

}  // namespace bitmill
