// Numbers are counted in units of their last decimal. Those of one length are matched digit by digit: while the digits
// so far equal a bound's, the next is limited by that bound's; once they differ from both, the rest are free.
#include "grammar/numbers.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "grammar/rules.h"

namespace bitmill::grammar {
namespace {

using Units = __int128;

constexpr int kDecimals = 9;
constexpr int kWholeDigits = 27;  // so that a number fits in `Units`

Units power_of_ten(int exponent) { return exponent == 0 ? 1 : 10 * power_of_ten(exponent - 1); }

std::string digits_of(Units units, int count) {
  std::string digits(count, '0');
  for (auto digit = digits.rbegin(); digit != digits.rend(); ++digit, units /= 10)
    *digit += static_cast<char>(units % 10);
  return digits;
}

/// The number nearest to the bound that it admits.
Units units_of(const Bound& bound, int decimals) {
  const auto scale = static_cast<long double>(power_of_ten(decimals));
  long double value = std::clamp(bound.value, -1e28L, 1e28L);
  if (decimals > 0) {  // such a number is read as a double, which must not round it onto the bound or past it
    const auto nearest = static_cast<double>(value);
    value = bound.admits(nearest) ? nearest : std::nextafter(nearest, bound.upper ? -HUGE_VAL : HUGE_VAL);
  }
  const long double whole = std::trunc(value);
  const long double fraction = std::round((value - whole) * scale);
  const Units units = static_cast<Units>(whole) * power_of_ten(decimals) + static_cast<Units>(fraction);
  // A client reads "0.1" as the same double as it wrote for the bound.
  const long double read = fraction == 0 ? whole : static_cast<double>(whole + fraction / scale);
  return bound.admits(read) ? units : units + (bound.upper ? -1 : 1);
}

std::string digit_range(int first, int last) {
  return first == last ? fmt::format("\"{:c}\"", static_cast<char>(first))
                       : fmt::format("[{:c}-{:c}]", static_cast<char>(first), static_cast<char>(last));
}

std::string any_decimals(int decimals) {
  return decimals > 0 ? fmt::format(R"( ("." {})?)", repeated("[0-9]", 1, decimals)) : "";
}

/// `low` and `high` are the digits that remain, the last `decimals` of them after the point.
std::string between(const std::string& low, const std::string& high, int decimals) {
  const int left = static_cast<int>(low.size());
  if (left == 0) return "";
  const std::string zeros(left - 1, '0');
  const std::string nines(left - 1, '9');
  const bool may_end = left <= decimals && low == '0' + zeros;
  if (low == '0' + zeros && high == '9' + nines) {
    if (left < decimals) return repeated("[0-9]", 0, left);
    return repeated("[0-9]", left - decimals, left - decimals) + any_decimals(decimals);
  }
  std::vector<std::string> options;
  const auto add = [&](int first, int last, const std::string& rest_low, const std::string& rest_high) {
    if (first <= last) options.push_back(digit_range(first, last) + " " + between(rest_low, rest_high, decimals));
  };
  if (low[0] == high[0]) {
    add(low[0], low[0], low.substr(1), high.substr(1));
  } else {
    const int from = low[0] + (low.ends_with(zeros) ? 0 : 1);
    const int to = high[0] - (high.ends_with(nines) ? 0 : 1);
    add(low[0], from - 1, low.substr(1), nines);
    add(from, to, zeros, nines);
    add(to + 1, high[0], zeros, high.substr(1));
  }
  return fmt::format("({}{}){}", left == decimals ? "\".\" " : "", any_of(options), may_end ? "?" : "");
}

void add_magnitudes(Units low, Units high, int decimals, const char* sign, std::vector<std::string>& options) {
  const bool unbounded = high == power_of_ten(kWholeDigits + decimals);
  for (int length = 1; length <= kWholeDigits; ++length) {
    const Units shortest = length == 1 ? 0 : power_of_ten(length - 1 + decimals);
    if (unbounded && length > 1 && low <= shortest) {
      options.push_back(fmt::format("{}[1-9] {}{}", sign, repeated("[0-9]", length - 1, -1), any_decimals(decimals)));
      return;
    }
    const Units first = std::max(low, shortest);
    const Units last = std::min(high, power_of_ten(length + decimals) - 1);
    if (first > last) continue;
    options.push_back(sign +
                      between(digits_of(first, length + decimals), digits_of(last, length + decimals), decimals));
  }
}

}  // namespace

std::optional<std::string> number_expression(const std::vector<Bound>& bounds, bool whole) {
  const std::string integer = R"("-"? ("0" | [1-9] [0-9]*))";
  if (bounds.empty()) return whole ? integer : integer + R"( ("." [0-9]+)? ([eE] [+\-]? [0-9]+)?)";
  const int decimals = whole ? 0 : kDecimals;
  Units high = power_of_ten(kWholeDigits + decimals);
  Units low = -high;
  for (const Bound& bound : bounds) {
    const Units units = units_of(bound, decimals);
    bound.upper ? high = std::min(high, units) : low = std::max(low, units);
  }
  std::vector<std::string> options;
  add_magnitudes(std::max<Units>(low, 0), high, decimals, "", options);
  add_magnitudes(std::max<Units>(-high, 1), -low, decimals, "\"-\" ", options);
  if (options.empty()) return std::nullopt;
  return any_of(options);
}

}  // namespace bitmill::grammar
