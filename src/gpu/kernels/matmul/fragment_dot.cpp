#include "gpu/kernels/matmul/fragment_dot.h"

#include "gpu/kernels/common/math.h"

namespace bitmill::gpu {

LoadedColumn::LoadedColumn(KernelBuilder& k, const PackFormat& format)
    : k_(k),
      format_(format),
      words_(k.variables<uint32_t>(format.tile_cols / 8)),
      factors_(k.variables<uint32_t>(format.runs_a_span() / 2)) {}

void LoadedColumn::load(U32 col) const {
  const FragmentLane lane(k_.lane());
  const PackedRef x(k_, "x", format_);
  const U32 row = min(lane.line, k_.scalar<uint32_t>("rows") - 1);
  const U32 span = lane.quarter * (format_.tile_cols / 4);
  const int runs = format_.runs_a_span();
  const Ptr<uint32_t> first = x.pair(row, span) + col * format_.words_a_tile();
  assign(factors_, (first + runs * kFragmentWords).load(runs / 2));
  for (int run = 0; run < runs; ++run) assign(slice(words_, 4 * run, 4), (first + run * kFragmentWords).load(4));
}

FragmentDot::FragmentDot(const LoadedColumn& column, const TileLayout& layout) : k_(column.k_), layout_(layout) {
  Vals<float> factors;
  for (int i = 0; i < 2 * std::ssize(column.factors_); ++i) {
    factors.push_back(unpack_bf16(*column.factors_[i / 2], i % 2));
  }
  const F32 largest = warp_max(maximum(factors), kLanesOfRow);
  // The largest is a power of two. Absent rows become zeros, which draw less of a card's limited power.
  const Bool has_row = FragmentLane(k_.lane()).line < k_.scalar<uint32_t>("rows");
  const F32 inverse = bitcast<float>(select(has_row, (2 * 127 << 23) - bitcast<uint32_t>(largest), U32(0)));
  for (int i = 0; i < std::ssize(column.words_); ++i) {
    const F32 ratio = factors[i / 4] * inverse;
    words_.push_back(bitcast<uint32_t>(bitcast<HalfPair>(*column.words_[i]) * pack_f16(ratio, ratio)));
  }
  const U32 own = FragmentLane(k_.lane()).column();
  factors_ = {shuffle(largest, FragmentLane::at(own)), shuffle(largest, FragmentLane::at(own + 1))};
  if (!takes_row_scales(layout) && layout.format().min) add_up_groups();
}

// As an A, the activations lie in the lanes that they do as a B. So a product with ones in the right places gives each
// lane the sum of its own words, in f32. They are means, which f16 holds.
void FragmentDot::add_up_groups() {
  const FragmentLane lane(k_.lane());
  const F32 share = select(lane.line / 2 == lane.quarter, F32(1 / static_cast<float>(layout_.group_cols())), F32(0.0F));
  const FragmentB own_words(Vals<uint32_t>(2, bitcast<uint32_t>(pack_f16(share, share))));
  const int words = layout_.group_cols() / 2;
  Vals<float> means;
  for (int first = 0; first < std::ssize(words_); first += words) {
    FragmentC<> c = FragmentC<>::zeros(kBatchRows);
    for (int i = 0; i < words; i += 4) c = mma(FragmentA(slice(words_, first + i, 4)), own_words, c);
    means.push_back(c[{0, 0}] + c[{8, 0}]);
  }
  for (int i = 0; i < std::ssize(means); i += 2) {
    const U32 rounded = bitcast<uint32_t>(pack_f16(means[i], means[i + 1]));
    const F16x2 rest = pack_f16(means[i] - unpack_f16(rounded, 0), means[i + 1] - unpack_f16(rounded, 1));
    group_sums_.emplace_back(Vals<uint32_t>{rounded, bitcast<uint32_t>(rest)});
  }
}

FragmentC<> FragmentDot::over_steps(const std::function<Vals<uint32_t>(int step)>& weights) const {
  std::array c{FragmentC<>::zeros(kBatchRows), FragmentC<>::zeros(kBatchRows)};  // two, to hide the mma's latency
  for (int step = 0; step < std::ssize(words_) / 2; ++step) {
    c[step % 2] = mma(FragmentA(weights(step)), FragmentB(slice(words_, 2 * step, 2)), c[step % 2]);
  }
  return c[0].map([&](Cell cell, F32 first) { return first + c[1][cell]; });
}

FragmentC<> FragmentDot::multiply_mins(TileReader& tile) const {
  const int group = layout_.group_cols();
  FragmentC<> c = FragmentC<>::zeros(kBatchRows);
  for (int i = 0; i < std::ssize(group_sums_); ++i) {
    const auto mins = [&](int half) { return tile[half].min_pair(2 * i * group); };
    c = mma(FragmentA({mins(0), mins(1), mins(0), mins(1)}), group_sums_[i], c);
  }
  return c;
}

FragmentC<> FragmentDot::multiply(TileReader& tile, const RowScales& scales) const {
  if (takes_row_scales(layout_)) {
    const U32 exponents = k_.scalar<uint32_t>("exponents");
    return over_steps([&](int step) { return tile.fragment(step, ir::MmaKind::f16, scales, exponents); })
        .map([&](Cell cell, F32 sum) { return sum * scales.inverse(cell.row / 8); });
  }
  const FragmentC<> mins = multiply_mins(tile);
  return over_steps([&](int step) { return tile.inner_fragment(step); }).map([&](Cell cell, F32 sum) {
    Decoder& row = tile[cell.row / 8];
    const F32 scaled = sum * (row.outer_scale() * inner_unit(layout_.format()));
    const float min_unit = static_cast<float>(layout_.group_cols()) / kSubnormalUnit;
    return group_sums_.empty() ? scaled : fma(mins[cell], row.outer_min() * min_unit, scaled);
  });
}

}  // namespace bitmill::gpu
