// Matmuls of any shape, with any mix of options that the op allows.
#include "base/sizes.h"
#include "selftest/cases/matmul_case.h"

namespace bitmill::selftest {
namespace {

using enum DType;

ExpertSpec draw_experts(Chooser& choose) {
  using enum Routing;
  ExpertSpec experts{choose.among({scattered, skewed, crowded, sparse, out_of_range, view}), choose.size(40)};
  if (experts.routing == view) return experts;
  experts.slots = choose.size(std::min<int64_t>(experts.count, 9));
  experts.row_per_pair = choose.one_in(2);
  experts.mix = choose.one_in(2);
  return experts;
}

/// Gated weights, more parts, or one matrix that is used in place.
void draw_weights(Chooser& choose, MatmulSpec& s, int64_t most_rows, int64_t most_cols) {
  const Format& format = draw_format(choose);
  int64_t block = format.block;
  s.format = format.name;
  s.n = choose.size(most_rows);
  if (choose.one_in(4)) {
    s.residence = Residence::borrowed;
  } else if (choose.one_in(4)) {
    s.gated = true;
  } else if (choose.one_in(4)) {
    for (int64_t parts = choose.between(1, 2); parts > 0; --parts) {
      const Format& other = draw_format(choose);
      s.more_parts.push_back({other.name, choose.size(most_rows / 2)});
      block = std::max<int64_t>(block, other.block);
    }
  }
  s.k = block * choose.size(ceil_div(most_cols, block));
}

void draw_operands(Chooser& choose, MatmulSpec& s) {
  s.x = draw_type(choose);
  s.accumulate = choose.one_in(4);
  s.y = s.accumulate ? f32 : draw_type(choose);
  s.norm = choose.one_in(3);
  s.bias = choose.one_in(3);
  if (choose.one_in(3)) s.activation = draw_activation(choose);
  // Near its knee, an activation of large inputs magnifies any rounding.
  const bool takes_large = s.x != f16 && s.y != f16 && !s.gated && s.activation == Activation::none;
  if (takes_large && choose.one_in(3)) s.inputs = choose.among({Inputs::large, Inputs::uneven});
  s.placement = draw_placement(choose);
}

}  // namespace

Case draw_matmul_case(Chooser& choose) {
  MatmulSpec spec;
  spec.m = choose.size(300);
  draw_weights(choose, spec, 300, spec.m > 64 ? 512 : 2048);
  draw_operands(choose, spec);
  return matmul_case(spec);
}

Case draw_experts_case(Chooser& choose) {
  MatmulSpec spec;
  spec.m = choose.size(70);
  spec.experts = draw_experts(choose);
  draw_weights(choose, spec, 70, 512);
  draw_operands(choose, spec);
  return matmul_case(spec);
}

}  // namespace bitmill::selftest
