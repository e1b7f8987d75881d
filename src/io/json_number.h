// The library casts a float to an integer unchecked, which for 1e300 is undefined.
#pragma once

#include <cmath>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <stdexcept>

namespace bitmill {

/// Takes 4 and 4.0. Call it under `reading_json`, which names the file.
inline int64_t whole_number(const nlohmann::json& value) {
  if (value.is_number_float()) {
    const auto number = value.get<double>();
    if (number != std::floor(number) || std::abs(number) > 0x1p62) {
      throw std::range_error(value.dump() + " is not a whole number in range");
    }
  }
  return value.get<int64_t>();
}

}  // namespace bitmill
