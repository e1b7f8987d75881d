// The search for one group's scale and offset, by least squared error. See prelude.h.
//
// The error is a jagged function of the line, with a local minimum for each way to assign the codes. So the search
// starts from several lines that stretch or clip the group's range a little, and from each takes a step of Lloyd's
// algorithm: round to codes, then solve for the best line given those codes.
#pragma once

#include "quant/lanes/numbers.h"

/// weight = scale * code + offset
struct Line {
  F scale;
  F offset;
};

/// If `Emphasized`, each weight's squared error counts by a factor: see emphasis.h.
template <bool Emphasized>
struct WeightGroup {
  const F* weights;
  const F* emphasis;
  int size;

  [[nodiscard]] F counted(int i, F term) const { return Emphasized ? emphasis[i] * term : term; }
  /// Emphasis makes the error more jagged, and so repays a finer search.
  [[nodiscard]] int starts(const BlockPlan& plan) const { return Emphasized ? 2 * plan.starts + 2 : plan.starts; }
};

/// The line that explains the most of the weights' sum of squares, which is the one of least error.
struct BestLine {
  Line line;
  F explained = all(-kInfinity);

  void offer(const Line& other, F amount) {
    const I better = amount > explained;  // never for NaN, which is what codes that are all alike give
    line = {better ? other.scale : line.scale, better ? other.offset : line.offset};
    explained = better ? amount : explained;
  }
};

/// Spreads the starts evenly from -1 to 1.
inline float reach_of(int starts, int start) {
  return static_cast<float>(start) / static_cast<float>(std::max(starts, 1));
}

template <class Group, class Codes>
F line_error(Group group, const Codes& codes, const Line& line) {
  const F inverse = inverse_of(line.scale);
  F error{};
  for (int i = 0; i < group.size; ++i) {
    const F x = group.weights[i] - line.offset;
    const F residual = x - codes.value(x * inverse) * line.scale;
    error += group.counted(i, residual) * residual;
  }
  return error;
}

template <class Group, class Codes>
void step_through_zero(Group group, const Codes& codes, F scale, BestLine& best) {
  const F inverse = inverse_of(scale);
  F qq{}, qx{};
  for (int i = 0; i < group.size; ++i) {
    const F x = group.weights[i];
    const F q = codes.value(x * inverse);
    qq += group.counted(i, q) * q;
    qx += group.counted(i, q) * x;
  }
  best.offer({qx / qq, F{}}, qx / qq * qx);
}

/// `peak` is the weight farthest from zero. It goes near the end of the codes that is farthest from zero.
template <class Group, class Codes>
Line fit_through_zero(Group group, const Codes& codes, const BlockPlan& plan, F peak) {
  const Levels& levels = plan.code.levels;
  const float step = (levels.highest() - levels.lowest()) / static_cast<float>(levels.count() - 1);
  const float end = plan.negative_scale ? levels.extreme() : levels.highest();
  if (!plan.negative_scale) peak = magnitude(peak);
  const int starts = group.starts(plan);
  BestLine best{{peak / end, F{}}};
  // With many codes, giving up a few costs little, and each start is a fresh draw of the rounding errors.
  const float stride = levels.count() > 32 ? 0.3F * reach_of(starts, plan.starts) : 0;
  for (int start = -starts; start <= starts; ++start) {
    const float inward = step * (reach_of(starts, start) + stride * static_cast<float>(start + starts));
    step_through_zero(group, codes, peak / (end < 0 ? end + inward : end - inward), best);
    // A lopsided table may suit the group better the other way round.
    if (!levels.is_uniform() && plan.negative_scale && start % 2 == 0) {
      step_through_zero(group, codes, peak / (levels.highest() - inward), best);
    }
  }
  for (int i = 0; i < plan.polish_steps; ++i) step_through_zero(group, codes, best.line.scale, best);
  return best.line;
}

/// The regression is on the weights less their mean, which keeps it precise at 8 bits.
template <class Group, class Codes>
void step_with_offset(Group group, const Codes& codes, F mean, bool negative, const Line& line, BestLine& best) {
  const F inverse = inverse_of(line.scale);
  const F shift = (mean - line.offset) * inverse;
  F q1{}, qq{}, qx{};
  for (int i = 0; i < group.size; ++i) {
    const F x = group.weights[i] - mean;
    const F q = codes.value(x * inverse + shift);
    q1 += group.counted(i, q);
    qq += group.counted(i, q) * q;
    qx += group.counted(i, q) * x;
  }
  const auto n = static_cast<float>(group.size);
  const F spread = qq - q1 * q1 / n;
  const F scale = spread > 0.25F ? qx / spread : all(std::numeric_limits<float>::quiet_NaN());
  const F offset = mean - scale * q1 / n;
  if (!negative) return best.offer({scale, offset}, scale * qx);
  // Where the offset would be positive, the best line that the format can store passes through zero.
  const I allowed = offset <= 0;
  const F whole = qx + mean * q1;
  best.offer({allowed ? scale : whole / qq, allowed ? offset : F{}},
             allowed ? scale * qx : whole / qq * whole - n * mean * mean);
}

template <class Group, class Codes>
Line fit_with_offset(Group group, const Codes& codes, const BlockPlan& plan, F low, F high) {
  const bool negative = plan.offset == BlockPlan::Offset::negative;
  const F most = all(negative ? 0 : kInfinity);
  low = min(low, most);
  F mean{};
  for (int i = 0; i < group.size; ++i) mean += group.counted(i, group.weights[i]);
  mean /= static_cast<float>(group.size);
  const float steps = plan.code.levels.highest();  // such codes start at 0
  const int starts = group.starts(plan);
  BestLine best{{(high - low) / steps, low}};
  for (int start = -starts; start <= starts; ++start) {
    const float excess = 0.25F + reach_of(starts, start);  // in codes; clipping pays more often than not
    const F scale = (high - low) / (steps + excess);
    // The excess goes to the low end, both ends and the high end in turn.
    const F offset = low + scale * (excess * 0.5F * static_cast<float>((start + starts) % 3));
    step_with_offset(group, codes, mean, negative, {scale, min(offset, most)}, best);
  }
  for (int i = 0; i < plan.polish_steps; ++i) step_with_offset(group, codes, mean, negative, Line(best.line), best);
  return best.line;
}

/// A line of nearly the least error, before its two numbers are themselves rounded.
template <class Group, class Codes>
Line fit_line(Group group, const Codes& codes, const BlockPlan& plan) {
  F low = group.weights[0];
  F high = low;
  for (int i = 1; i < group.size; ++i) {
    low = min(low, group.weights[i]);
    high = max(high, group.weights[i]);
  }
  if (plan.offset != BlockPlan::Offset::none) return fit_with_offset(group, codes, plan, low, high);
  const F peak = -low > high ? low : high;
  // Scales that are 8-bit floats lie too far apart for a fitted line to survive rounding.
  const Levels& scales = plan.scale.levels;
  if (scales.is_listed() && !scales.is_uniform()) return {magnitude(peak) / plan.code.levels.highest(), F{}};
  return fit_through_zero(group, codes, plan, peak);
}
