#pragma once

#include <algorithm>
#include <array>

#include "gpu/checker/checker.h"

namespace bitmill::selftest {

/// The instructions that all warps of a launch executed. Copies to and from variables, and the marks of a scope, are
/// none.
inline int64_t issued(const gpu::checker::LaunchCounts& counts) {
  using gpu::ir::Op;
  constexpr std::array kFree{Op::read, Op::assign, Op::bitcast, Op::begin_loop, Op::end_if};
  int64_t total = 0;
  for (const auto& [op, count] : counts.instructions) total += std::ranges::count(kFree, op) > 0 ? 0 : count;
  return total;
}

}  // namespace bitmill::selftest
