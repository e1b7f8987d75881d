// Arithmetic on sizes.
#pragma once

#include <cstdint>
#include <type_traits>

#include "base/error.h"

namespace bitmill {

template <class T>
constexpr T ceil_div(T value, std::type_identity_t<T> step) {
  return (value + step - 1) / step;
}

template <class T>
constexpr T round_up(T value, std::type_identity_t<T> step) {
  return ceil_div(value, step) * step;
}

/// For sizes that come from a file or a caller.
inline int64_t checked_mul(int64_t a, int64_t b, ErrorKind kind = ErrorKind::invalid_argument) {
  int64_t product = 0;
  if (a < 0 || b < 0 || __builtin_mul_overflow(a, b, &product)) fail(kind, "the size {} x {} is out of range", a, b);
  return product;
}

}  // namespace bitmill
