// A search among whole numbers.
#pragma once

#include <cstdint>

namespace bitmill {

/// The largest value in [least, most] that fits, or `least`.
template <class Fits>
int64_t largest(int64_t least, int64_t most, const Fits& fits) {
  while (least < most) {
    const int64_t middle = most - (most - least) / 2;
    if (fits(middle)) {
      least = middle;
    } else {
      most = middle - 1;
    }
  }
  return least;
}

}  // namespace bitmill
