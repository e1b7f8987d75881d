#include "selftest/cases/matmul_case.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "base/sizes.h"
#include "ops/card.h"

namespace bitmill::selftest {
namespace {

/// The relative error of a few dot products is mostly luck, so small problems are repeated on fresh inputs.
constexpr int64_t kFewestResults = 128;
/// Rounding x to three bits of mantissa gives an error of 2.7%. The cases with `Inputs::e4m3` get no such allowance.
constexpr double kE4m3Tolerance = 4e-2;
constexpr int64_t kMostRowsWithoutE4m3 = 32;
constexpr int64_t kRunsOfACache = 3;  // so that later runs find what earlier ones brought
constexpr int64_t kLargeStackBytes = int64_t{1} << 30;

bool has_ids(const MatmulSpec& s) { return s.experts.routing != Routing::none && s.experts.routing != Routing::view; }

WeightSpec weight_spec(const MatmulSpec& s) {
  WeightSpec spec{{{s.format, s.n}}, s.k, s.experts.count, s.gated, s.sizes};
  spec.parts.insert(spec.parts.end(), s.more_parts.begin(), s.more_parts.end());
  return spec;
}

int64_t weight_rows(const MatmulSpec& s) {
  int64_t rows = s.gated ? 2 * s.n : s.n;
  for (const PartSpec& part : s.more_parts) rows += part.rows;
  return rows;
}

int64_t weight_bytes(const MatmulSpec& s) {
  return Matrix{&format_named(s.format), weight_rows(s) * s.experts.count, s.k}.bytes();
}

std::string name_of(const MatmulSpec& s) {
  constexpr std::array kInputs{"", "large/", "large_sum/", "uneven/", "e4m3/"};
  constexpr std::array kSizes{"", "range_by_row/", "range_by_column/", "own_scales/"};
  constexpr std::array kRoutings{"", "scattered/", "crowded/", "skewed/", "sparse/", "out_of_range/", "view/"};
  std::string name = fmt::format("{}/{}/m{}/n{}/k{}/", has_ids(s) ? "experts" : "matmul", s.format, s.m, s.n, s.k);
  for (const PartSpec& part : s.more_parts) name += fmt::format("and/{}/n{}/", part.format, part.rows);
  if (s.experts.routing != Routing::none) name += fmt::format("{}of{}/", s.experts.slots, s.experts.count);
  name += tag("cached", s.experts.cached);
  return name + kRoutings.at(static_cast<size_t>(s.experts.routing)) + tag(s.experts.row_per_pair, "pairs") +
         tag(s.experts.mix, "mix") + tag(s.x, s.y) + tag(s.norm, "norm") + tag(s.gated, "gated") + tag(s.bias, "bias") +
         tag(s.activation) + tag(s.clamp, "clamp") + tag(s.accumulate, "accumulate") +
         kInputs.at(static_cast<size_t>(s.inputs)) + kSizes.at(static_cast<size_t>(s.sizes)) + tag(s.residence) +
         tag(s.placement);
}

std::vector<float> activations(const MatmulSpec& s, int64_t rows, Random& random) {
  std::vector<float> values = random.normals(rows * s.k, s.norm ? 0.4F : 1);
  for (int64_t i = 0; i < rows; ++i) {
    const auto row = std::span(values).subspan(i * s.k, s.k);
    if (s.sizes == Sizes::by_column) {
      const Format& format = format_named(s.format);
      for (int64_t column = 0; column < s.k; ++column) row[column] /= size_factor(format, s.sizes, 0, column);
    } else if (s.inputs == Inputs::large) {
      for (const float value : {1e5F, -1e5F, 1e5F}) row[random.below(s.k)] = value;
    } else if (s.inputs == Inputs::large_sum) {
      std::ranges::fill(row.subspan(32 * int64_t{random.below(s.k / 32)}, 32), 3000.0F);
    } else if (s.inputs == Inputs::uneven) {
      for (float& value : row) value *= std::array{1e5F, 1e-5F, 0.0F, 1.0F}[i % 4];
    } else if (s.inputs == Inputs::e4m3) {
      const float unit = 1 / (100.0F + static_cast<float>(i));
      for (float& value : row) {
        const float magnitude = std::ldexp(8.0F + static_cast<float>(random.below(8)), random.below(10) - 5);
        value = unit * std::copysign(magnitude, value);
      }
      row[random.below(s.k)] = unit * 448;
    }
  }
  return values;
}

std::vector<int32_t> expert_ids(const MatmulSpec& s, Random& random) {
  const auto count = static_cast<int32_t>(s.experts.count);
  std::vector<int32_t> ids;
  for (int64_t token = 0; token < s.m; ++token) {
    const std::vector<int32_t> order = random.permutation(count);
    ids.insert(ids.end(), order.begin(), order.begin() + s.experts.slots);
  }
  const std::array invalid{count, -1, std::numeric_limits<int32_t>::max(), std::numeric_limits<int32_t>::min()};
  for (size_t i = 0; i < ids.size(); ++i) {
    if (s.experts.routing == Routing::crowded) ids[i] = count - 1;
    if (s.experts.routing == Routing::skewed) ids[i] = std::countr_zero(i + 1) % count;
    if (s.experts.routing == Routing::sparse) ids[i] = std::array{count - 1, 0, count / 2}[i % 3];
    if (s.experts.routing == Routing::out_of_range && i % 3 == 0) ids[i] = invalid[i / 3 % invalid.size()];
  }
  return ids;
}

double tolerance_of(const MatmulSpec& s, Arithmetic arithmetic) {
  const bool outliers = s.inputs == Inputs::large || s.inputs == Inputs::large_sum;
  double tolerance = 0;
  for (const PartSpec& part : weight_spec(s).parts) {
    const Format& format = format_named(part.format);
    tolerance = std::max(tolerance, matmul_tolerance(arithmetic, format, s.x, outliers));
    const bool many_rows = s.m * s.experts.slots > kMostRowsWithoutE4m3;
    if (format.e4m3_activations && arithmetic == Arithmetic::half && many_rows && s.inputs != Inputs::e4m3) {
      tolerance = std::max(tolerance, kE4m3Tolerance);
    }
  }
  return s.gated ? 2 * tolerance : tolerance;  // The relative errors of a product's two factors add.
}

/// Outputs of each size are judged apart, since the large ones would hide any error in the small.
void expect_by_size(const MatmulSpec& s, const Matmul& op, std::span<const int32_t> ids, Rig& rig) {
  const int64_t rows_at_once = ids.empty() ? op.y.rows : 1;
  for (int64_t row = 0; row < op.y.rows; row += rows_at_once) {
    const int64_t expert = ids.empty() ? op.w.expert : ids[row];
    for (int64_t output = 0; output < op.y.cols; ++output) {
      rig.expect(fmt::format("y of size {}", (expert * kExpertStep + output) % kSizeCycle),
                 op.y.row_range(row, rows_at_once).col_range(output, 1), tolerance_of(s, rig.arithmetic()));
    }
  }
}

void multiply(const MatmulSpec& s, WeightView w, Rig& rig) {
  const int64_t pairs = s.m * s.experts.slots;
  const int64_t x_rows = s.experts.row_per_pair ? pairs : s.m;
  const int64_t y_rows = s.experts.mix ? s.m : pairs;
  const int64_t outputs = w.weights->shape().outputs();
  const int64_t fewest = std::max(kFewestResults * (s.sizes == Sizes::by_row ? kSizeCycle : 1),
                                  s.experts.cached >= pairs ? kRunsOfACache * y_rows * outputs : 0);
  for (int64_t results = 0; results < fewest; results += y_rows * outputs) {
    Matmul op{.w = w, .activation = s.activation, .accumulate = s.accumulate};
    op.x = rig.floats(s.x, x_rows, activations(s, x_rows, rig.random()));
    op.y = s.accumulate ? rig.writable(rig.normal(s.y, y_rows, outputs, 0.5F)) : rig.output(s.y, y_rows, outputs);
    if (s.norm) op.norm = rig.rms_scale(s.k);
    const int64_t bias_rows = has_ids(s) ? s.experts.count : 1;
    if (s.bias) op.bias = rig.normal(DType::f32, bias_rows, outputs, 0.5F);
    if (s.bias && s.gated) op.up_bias = rig.normal(DType::f32, bias_rows, outputs, 0.5F);
    if (s.clamp) op.clamp = {1.25F, 1};
    const std::vector<int32_t> ids = has_ids(s) ? expert_ids(s, rig.random()) : std::vector<int32_t>();
    if (has_ids(s)) op.expert_ids = rig.ints(s.m, ids);
    if (s.experts.mix) op.expert_mix = rig.normal(DType::f32, s.m, s.experts.slots, 0.15F, 0.5F);
    if (s.experts.routing == Routing::out_of_range) {
      rig.run_faulting(op);
    } else {
      rig.run(op);
    }
    if (s.sizes == Sizes::by_row) {
      expect_by_size(s, op, ids, rig);
    } else {
      rig.expect("y", op.y, tolerance_of(s, rig.arithmetic()));
    }
  }
}

}  // namespace

std::unique_ptr<Weights> cached_weights(Rig& rig, const WeightSpec& spec, int64_t slots) {
  const RandomWeights host(spec, rig.random());
  Card* card = card_of(rig.device());
  if (card == nullptr || !card->can_cache_experts()) return rig.device().prepare(host.source());
  card->share_misses(2, 0.5F);
  return card->prepare_cached(host.source(), slots);
}

Case matmul_case(const MatmulSpec& spec) {
  const bool large = weight_bytes(spec) > kLargeStackBytes;
  const auto body = [spec, large](Rig& rig) {
    if (large) rig.require_memory(2 * weight_bytes(spec));
    rig.place(spec.placement);
    if (spec.experts.cached > 0)
      return multiply(spec, {cached_weights(rig, weight_spec(spec), spec.experts.cached).get()}, rig);
    // The reference would expand prepared weights to f32.
    const bool must_borrow = large && rig.arithmetic() == Arithmetic::exact;
    WeightView w = rig.weights(weight_spec(spec), must_borrow ? Residence::borrowed : spec.residence);
    if (spec.experts.routing == Routing::view) w.expert = spec.experts.count - 1;
    multiply(spec, w, rig);
  };
  const int64_t pairs = spec.m * spec.experts.slots;
  const int64_t work = (pairs + kWorkPerValue * spec.experts.count) * weight_rows(spec) * spec.k +
                       kWorkPerValue * pairs * (weight_rows(spec) + spec.k);
  return {name_of(spec), cost_of(work), body,
          large || spec.experts.cached > 0 || spec.experts.routing == Routing::out_of_range};
}

}  // namespace bitmill::selftest
