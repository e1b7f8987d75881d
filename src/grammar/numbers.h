// The JSON numbers within a range, as an expression over their digits.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace bitmill::grammar {

struct Bound {
  long double value = 0;
  bool upper = false;
  bool exclusive = false;

  [[nodiscard]] bool admits(long double number) const {
    return number == value ? !exclusive : (number < value) == upper;
  }
};

/// Nothing if there is none. A number with bounds has no exponent, and at most nine decimals.
std::optional<std::string> number_expression(const std::vector<Bound>& bounds, bool whole);

}  // namespace bitmill::grammar
