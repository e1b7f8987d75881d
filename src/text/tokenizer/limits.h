// What a tokenizer's file may ask for. Each is well above any real model's; docs/formats.md lists them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/error.h"
#include "base/fuzzing.h"

namespace bitmill::text {

constexpr int64_t kMaxTokens = int64_t{1} << (kFuzzing ? 12 : 23);
constexpr size_t kMaxTokenBytes = 8192;     // finding the pieces of a token takes the square of its length
constexpr size_t kMaxUnigramBytes = 256;    // the same, at each character of a text
constexpr size_t kMaxSteps = 256;           // normalizers, or pre-tokenizers, which call each other
constexpr size_t kMaxFramingTokens = 4096;  // put before a text, or after it
constexpr size_t kMaxGrowth = 64;           // NFKC, then a character a byte, reach 22

/// Steps that each double a text would soon fill the memory.
inline void check_growth(size_t before, size_t after) {
  if (after > kMaxGrowth * (before + 16)) {
    fail(ErrorKind::bad_file, "the tokenizer makes the text over {} times as long, which is the limit", kMaxGrowth);
  }
}

}  // namespace bitmill::text
