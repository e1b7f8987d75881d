// The ops that turn logits into tokens.
#pragma once

#include <cstdint>

#include "bitmill/tensor.h"

namespace bitmill {

/// One row of `Sample::settings`. The filters apply in this order, on logits / temperature, and keep all of a tie.
struct SampleSettings {
  float temperature = 0;  // 0 is greedy
  int32_t top_k = 0;      // 0 keeps all
  float top_p = 1;        // keeps the fewest likeliest tokens whose share of what top_k kept reaches this
  float min_p = 0;        // keeps tokens at least this likely relative to the likeliest
  uint32_t seed_low = 0;  // a fresh seed for each draw
  uint32_t seed_high = 0;
};
constexpr int64_t kSampleSettingsWords = sizeof(SampleSettings) / 4;

/// A draw picks the kept token with the largest `logit / temperature - log(-log(u))`, where
/// u = ((sample_hash(...) >> 9) + 0.5) / 2^23. That is exact sampling, needs no sort, and agrees across back ends.
template <class U32>
constexpr U32 sample_hash(U32 seed_low, U32 seed_high, U32 token) {
  const auto mix = [](U32 v) {
    v = (v ^ v >> 16U) * 0x85EBCA6BU;
    v = (v ^ v >> 13U) * 0xC2B2AE35U;
    return v ^ v >> 16U;
  };
  return mix(mix(token * 0x9E3779B9U + seed_low) ^ seed_high);
}

/// The words of a mask with a bit for each token. Token t has bit t % 32 of word t / 32.
constexpr int64_t mask_words(int64_t tokens) { return (tokens + 31) / 32; }

/// Without settings, the argmax of each row. Ties go to the lowest index. NaN counts as minus infinity, and so does a
/// token whose bit of `mask` is clear. The token is always in range, so that a later step may read it unchecked.
struct Sample {
  Tensor logits;      // float [M, V]
  Tensor tokens;      // i32 [1, M]
  Tensor settings;    // i32 [M, kSampleSettingsWords], holding SampleSettings
  Tensor mask;        // i32 [M, mask_words(V)]; optional
  Tensor not_finite;  // i32 [1, M]: gets 1 if any logit of the row, masked or not, is NaN or infinite, else 0; optional
};

/// One row of `ChangeLogits::changes`: with l the token's logit plus `bias`, the logit becomes
/// (l > 0 ? l / penalty : l * penalty) + addend.
struct LogitChange {
  int32_t token = 0;
  float penalty = 1;
  float addend = 0;
  float bias = 0;
};
constexpr int64_t kLogitChangeWords = sizeof(LogitChange) / 4;

/// In place. Row i gets the changes [starts[i], starts[i + 1]), whose tokens differ. One out of range faults the
/// device.
struct ChangeLogits {
  Tensor logits;   // f32 [M, V]
  Tensor starts;   // i32 [1, M + 1]
  Tensor changes;  // i32 [any, kLogitChangeWords], holding LogitChange
};

/// The logarithm of the softmax at each row's token, and then at its K likeliest tokens, best first. Ties go to the
/// lowest index, and NaN counts as minus infinity. A token out of range faults the device.
struct Logprobs {
  Tensor logits;    // f32 [M, V]
  Tensor tokens;    // i32 [1, M]
  Tensor logprobs;  // f32 [M, 1 + K]
  Tensor top;       // i32 [M, K], K at most V; absent for 0
};

}  // namespace bitmill
