// A template comes with a downloaded model, so its use of stack, time and memory is bounded.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/fuzzing.h"

namespace bitmill::jinja {

constexpr size_t kMaxSourceBytes = size_t{1} << 20;
constexpr int kMaxSyntaxDepth = 100;  // brackets and blocks within each other
constexpr int kMaxChainLength = 500;  // a + b + c + ...
constexpr int kMaxValueDepth = 200;
constexpr int kMaxStackDepth = 1000;  // expressions, blocks and macro calls under way at once
constexpr size_t kMaxBytes = size_t{64} << (kFuzzing ? 10 : 20);  // of one value, and of the output

// A step is one expression, one statement, or this many bytes that an operation reads or writes.
constexpr size_t kBytesPerStep = 64;
constexpr uint64_t kBaseSteps = kFuzzing ? 5000 : 10'000'000;
constexpr uint64_t kStepsPerInputByte = kFuzzing ? 0 : 16;
constexpr double kSecondsForBaseSteps = 2;

}  // namespace bitmill::jinja
