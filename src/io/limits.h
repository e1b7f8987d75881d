// What a file may ask of its reader. Each is well above any real model's; docs/formats.md lists them.
#pragma once

#include <cstdint>

namespace bitmill::limits {

constexpr int64_t kTensors = 1 << 20;  // in one checkpoint
constexpr int64_t kShards = 10'000;
constexpr int64_t kRank = 8;
constexpr int64_t kElements = int64_t{1} << 40;  // in one tensor
constexpr int64_t kNameBytes = 4096;             // of a GGUF key or tensor

constexpr int64_t kMetadataKeys = 1 << 16;
constexpr int64_t kArrayLength = 1 << 24;
constexpr int kArrayDepth = 8;

constexpr int64_t kTextBytes = 512 << 20;
constexpr int64_t kJsonBytes = 128 << 20;
constexpr int64_t kJsonValues = 1 << 22;
constexpr int kJsonDepth = 128;

}  // namespace bitmill::limits
