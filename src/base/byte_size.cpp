#include "base/byte_size.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <string>

#include "base/error.h"
#include "base/strings.h"

namespace bitmill {

int64_t parse_byte_size(std::string_view text) {
  const std::string_view size = trimmed(text);
  const std::string_view digits = size.substr(0, size.find_first_not_of("0123456789."));
  std::string unit(trimmed(size.substr(digits.size())));
  std::ranges::transform(unit, unit.begin(), [](unsigned char c) { return std::tolower(c); });
  const size_t prefix = unit.empty() ? std::string_view::npos : std::string_view("kmgt").find(unit[0]);
  const bool has_prefix = prefix != std::string_view::npos;
  const std::string_view rest = std::string_view(unit).substr(has_prefix ? 1 : 0);

  double number = 0;
  double divisor = 1;
  for (size_t i = 0; i < digits.size(); ++i) {
    if (digits[i] == '.') continue;
    number = 10 * number + (digits[i] - '0');
    if (digits.find('.') < i) divisor *= 10;
  }
  const double bytes = std::ldexp(number / divisor, has_prefix ? 10 * (static_cast<int>(prefix) + 1) : 0);
  const bool is_unit = rest.empty() || rest == "b" || (has_prefix && rest == "ib");
  if (!is_unit || std::ranges::count(digits, '.') > 1 || !(bytes >= 1 && bytes <= 0x1p60)) {
    fail(ErrorKind::invalid_argument, "'{}' is not a size, such as 10G, 1.5G or 512M", text);
  }
  return static_cast<int64_t>(bytes);
}

}  // namespace bitmill
