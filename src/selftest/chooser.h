// The choices from which a case is drawn.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <utility>

namespace bitmill::selftest {

/// Smaller numbers make simpler cases, so that a property tester can shrink one that fails.
class Chooser {
 public:
  /// `below(end)` is in [0, end).
  explicit Chooser(std::function<int64_t(int64_t)> below) : below_(std::move(below)) {}

  int64_t between(int64_t first, int64_t last) { return first + below_(last - first + 1); }
  bool one_in(int64_t count) { return below_(count) == count - 1; }

  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[below_(std::ssize(choices))];
  }

  /// From 1 to `most`. Each octave is as likely as another, and half of all sizes are within 1 of a power of two.
  int64_t size(int64_t most) {
    const int64_t power = int64_t{1} << below_(std::bit_width(static_cast<uint64_t>(most)));
    const int64_t offset = one_in(2) ? below_(power) : among({0, 1, -1});
    return std::clamp<int64_t>(power + offset, 1, most);
  }

 private:
  std::function<int64_t(int64_t)> below_;
};

}  // namespace bitmill::selftest
