// The error is a jagged function of the line, with a local minimum for each way to assign the codes. So the search
// starts from several lines that stretch or clip the group's range a little, and from each takes a step of Lloyd's
// algorithm: round to codes, then solve for the best line given those codes.
#include "quant/fit.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace bitmill {
namespace {

constexpr int kPolishSteps = 3;  // further steps from the best start

/// On each side of the line that spans the range exactly. 8-bit codes are too fine for a search to be worth its time.
int starts_for(const Levels& codes) { return codes.count() > 64 ? 0 : 5; }

float sum(Lanes lanes) { return (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]); }

/// Over a group, of the codes q and the residuals r.
struct Sums {
  float q, qq, r, qr, rr;
};

template <class Round>
[[gnu::always_inline]] inline Sums sums_of(std::span<const float> weights, Line line, Round round) {
  const float inverse = inverse_of(line.scale);
  Lanes q{}, qq{}, r{}, qr{}, rr{};
  for (size_t i = 0; i < weights.size(); i += kLanes) {
    const Lanes x = load_lanes(&weights[i]) - line.offset;
    const Lanes code = round(x * inverse);
    const Lanes residual = x - code * line.scale;
    q += code;
    qq += code * code;
    r += residual;
    qr += code * residual;
    rr += residual * residual;
  }
  return {sum(q), sum(qq), sum(r), sum(qr), sum(rr)};
}

class Search {
 public:
  Search(std::span<const float> weights, const Levels& codes, Freedom freedom, Line fallback)
      : weights_(weights), codes_(codes), freedom_(freedom), best_(fallback) {}

  /// Regresses the residuals, not the weights, on the codes: that keeps the error precise at 8 bits.
  void step_from(Line line) {
    const auto [q, qq, r, qr, rr] = codes_.with_rounding([&](auto round) { return sums_of(weights_, line, round); });
    const auto n = static_cast<float>(weights_.size());

    float shift = 0;
    if (const float spread = n * qq - q * q; freedom_.offset != Freedom::Offset::none && spread > 0) {
      shift = (qq * r - q * qr) / spread;
      if (freedom_.offset == Freedom::Offset::negative) shift = std::min(shift, -line.offset);
    }
    const float tilt = qq > 0 ? (qr - shift * q) / qq : 0;
    const float error = rr - tilt * tilt * qq - shift * (2 * r - n * shift);
    if (error < least_) {
      least_ = error;
      best_ = {line.scale + tilt, line.offset + shift};
    }
  }

  Line polished() {
    for (int step = 0; step < kPolishSteps; ++step) {
      const float before = least_;
      step_from(best_);
      if (least_ > 0.999F * before) break;
    }
    return best_;
  }

 private:
  std::span<const float> weights_;
  const Levels& codes_;
  Freedom freedom_;
  Line best_;
  float least_ = std::numeric_limits<float>::infinity();
};

Line fit_with_offset(std::span<const float> weights, const Levels& codes, Freedom freedom, float low, float high) {
  if (freedom.offset == Freedom::Offset::negative) low = std::min(low, 0.0F);
  const float steps = codes.highest();  // such codes start at 0
  Search search(weights, codes, freedom, {(high - low) / steps, low});
  const int starts = starts_for(codes);
  for (int start = -starts; start <= starts; ++start) {
    const float excess = 0.25F + 0.2F * static_cast<float>(start);  // in codes; clipping pays more often than not
    const float scale = (high - low) / (steps + excess);
    // The excess goes to the low end, both ends and the high end in turn.
    const float offset = low + scale * excess * 0.5F * static_cast<float>((start + starts) % 3);
    search.step_from({scale, freedom.offset == Freedom::Offset::negative ? std::min(offset, 0.0F) : offset});
  }
  return search.polished();
}

/// `peak` is the weight farthest from zero. It goes near the end of the codes that is farthest from zero.
Line fit_through_zero(std::span<const float> weights, const Levels& codes, Freedom freedom, float peak) {
  const float step = (codes.highest() - codes.lowest()) / static_cast<float>(codes.count() - 1);
  const float end = freedom.negative_scale ? codes.extreme() : std::copysign(codes.highest(), peak);
  Search search(weights, codes, freedom, {peak / end, 0});
  const int starts = starts_for(codes);
  for (int start = -starts; start <= starts; ++start) {
    // With many codes, giving up a few costs little, and each start is a fresh draw of the rounding errors.
    const float inward =
        static_cast<float>(start) * 0.2F + (codes.count() > 32 ? 0.3F * static_cast<float>(start + starts) : 0);
    search.step_from({peak / (end - std::copysign(step, end) * inward), 0});
    // A lopsided table may suit the group better the other way round.
    if (!codes.is_uniform() && freedom.negative_scale && start % 2 == 0) {
      search.step_from({peak / (codes.highest() - step * inward), 0});
    }
  }
  return search.polished();
}

}  // namespace

float line_error(std::span<const float> weights, const Levels& codes, Line line) {
  return codes.with_rounding([&](auto round) { return sums_of(weights, line, round).rr; });
}

Line fit_line(std::span<const float> weights, const Levels& codes, Freedom freedom) {
  float low = weights[0];
  float high = weights[0];
  for (const float weight : weights) {
    low = std::min(low, weight);
    high = std::max(high, weight);
  }
  if (freedom.offset != Freedom::Offset::none) return fit_with_offset(weights, codes, freedom, low, high);
  return fit_through_zero(weights, codes, freedom, -low > high ? low : high);
}

}  // namespace bitmill
