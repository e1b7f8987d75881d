#include "quant/levels.h"

#include <algorithm>
#include <cmath>
#include <map>

namespace bitmill {

Levels::Levels(const Field& field, float if_absent) : encoding(field.encoding), bias(field.bias) {
  std::map<float, uint32_t> levels;
  if (!field) levels[if_absent] = 0;
  for (uint32_t code = 0; field && field.bits() <= 8 && code < 1U << field.bits(); ++code) {
    // E8M0's least code means 2^-127 to GGUF, but 0 to some decoders.
    if (const float value = field.value(code); std::isnormal(value) || value == 0) levels.emplace(value, code);
  }
  for (const auto& [value, code] : levels) {
    if (!values.empty()) midpoints.push_back(values.back() / 2 + value / 2);
    values.push_back(value);
    bits.push_back(code);
  }
}

int Levels::index_above(float x) const {
  return static_cast<int>(std::ranges::lower_bound(values, x) - values.begin());
}

}  // namespace bitmill
