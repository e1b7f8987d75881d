// Sampling settings: their range, their defaults, and the seed of each draw.
#include "engine/sampling.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace bitmill {

void Sampling::check() const {
  if (temperature >= 0 && temperature < 1e30F && top_k >= 0 && top_p >= 0 && top_p <= 1 && min_p >= 0 && min_p <= 1) {
    return;
  }
  fail(ErrorKind::invalid_argument,
       "the temperature ({}) and top-k ({}) must be 0 or more, and top-p ({}) and min-p ({}) from 0 to 1", temperature,
       top_k, top_p, min_p);
}

void Penalties::check() const {
  if (window < 0) fail(ErrorKind::invalid_argument, "the penalties' window ({}) must be 0 or more", window);
  if (repetition >= 1e-3F && repetition <= 1e3F && std::abs(frequency) <= 1e3F && std::abs(presence) <= 1e3F) return;
  fail(
      ErrorKind::invalid_argument,
      "the repetition penalty ({}) must be from 0.001 to 1000, and the frequency ({}) and presence ({}) penalties from "
      "-1000 to 1000",
      repetition, frequency, presence);
}

SampleSettings Sampling::at(int64_t position) const {
  // Each of these leaves only the likeliest token, and a greedy step is cheaper.
  if (temperature < 1e-6F || top_k == 1 || top_p == 0) return {};
  uint64_t bits = seed + 0x9E3779B97F4A7C15U * static_cast<uint64_t>(position);  // SplitMix64
  bits = (bits ^ bits >> 30U) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ bits >> 27U) * 0x94D049BB133111EBU;
  bits ^= bits >> 31U;
  return {temperature, top_k, top_p, min_p, static_cast<uint32_t>(bits), static_cast<uint32_t>(bits >> 32U)};
}

}  // namespace bitmill
