#include "quant/levels.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/half.h"

namespace bitmill {

Levels::Levels(const Field& field, float if_absent) : encoding_(field.encoding) {
  if (!field) {
    levels_.push_back({if_absent, 0});
  } else if (field.bits() <= 8) {
    for (uint32_t bits = 0; bits < 1U << field.bits(); ++bits) {
      const float value = field.value(bits);
      const bool seen = std::ranges::any_of(levels_, [&](const Level& level) { return level.value == value; });
      // E8M0's least code means 2^-127 to GGUF, but 0 to some decoders.
      if (!seen && (std::isnormal(value) || value == 0)) levels_.push_back({value, bits});
    }
    std::ranges::sort(levels_, {}, &Level::value);
  }
  for (int i = 1; i < count(); ++i) midpoints_.push_back(levels_[i - 1].value / 2 + levels_[i].value / 2);
  uniform_ = encoding_ == Encoding::integer || encoding_ == Encoding::twos_complement;
}

Level Levels::nearest(float x) const {
  if (is_listed()) return levels_[std::ranges::lower_bound(midpoints_, x) - midpoints_.begin()];
  if (encoding_ == Encoding::f32) return {x, std::bit_cast<uint32_t>(x)};
  const uint16_t bits = encoding_ == Encoding::f16 ? float_to_f16(x) : float_to_bf16(x);
  return {encoding_ == Encoding::f16 ? f16_to_float(bits) : bf16_to_float(bits), bits};
}

void Levels::around(float x, int reach, std::vector<Level>& out) const {
  if (!is_listed()) return out.assign(1, nearest(x));
  const auto above = static_cast<int>(std::ranges::lower_bound(levels_, x, {}, &Level::value) - levels_.begin());
  out.assign(levels_.begin() + std::max(above - reach, 0), levels_.begin() + std::min(above + reach, count()));
}

std::array<uint32_t, kLanes> Levels::nearest_bits(Lanes x) const {
  if (!uniform_ && count() > 16)
    return {nearest(x[0]).bits, nearest(x[1]).bits, nearest(x[2]).bits, nearest(x[3]).bits};
  const Indices index =
      uniform_ ? __builtin_convertvector(round_between(x, lowest(), highest()) - lowest(), Indices) : index_in_table(x);
  return {levels_[index[0]].bits, levels_[index[1]].bits, levels_[index[2]].bits, levels_[index[3]].bits};
}

}  // namespace bitmill
