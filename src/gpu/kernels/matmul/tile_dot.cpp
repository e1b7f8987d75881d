#include "gpu/kernels/matmul/tile_dot.h"

#include <bit>
#include <numeric>

#include "base/error.h"
#include "gpu/kernels/common/math.h"
#include "gpu/kernels/matmul/packed.h"
#include "gpu/kernels/tiles/reader.h"
#include "gpu/lang/fragment.h"

namespace bitmill::gpu {
namespace {

constexpr float kLargestStep = 127 * 256;
// Adding this rounds to an integer q and leaves q + 128 in the low 16 bits, so that q = 256 * high + (low - 128).
constexpr float kRoundingBias = 0x1.8p23F + 128;

bool is_e4m3(const TileLayout& layout) { return layout.format().code.encoding == Encoding::e4m3; }

int activation_bytes(const TileLayout& layout, int k_tiles) {
  return k_tiles * (layout.format().is_dense() ? 4 * layout.cols() : 2 * layout.cols() + 16 * (1 + layout.groups()));
}

/// Lookups set this kernel's pace, so a codebook gets its copies if they leave room for the rings.
int codebook_copies(const TileLayout& layout, int k_tiles) {
  const int room = std::min(32 << 10, (68 << 10) - activation_bytes(layout, k_tiles));
  for (const int copies : {32, 16}) {
    if (DecodeContext::staged_bytes(layout.format(), copies) <= room) return copies;
  }
  return 1;
}

}  // namespace

int TileDot::shared_bytes(const TileLayout& layout, int k_tiles) {
  return activation_bytes(layout, k_tiles) +
         DecodeContext::staged_bytes(layout.format(), codebook_copies(layout, k_tiles));
}

TileDot::TileDot(KernelBuilder& k, const TileLayout& layout, int k_tiles, Bytes shared)
    : k_(&k),
      layout_(layout),
      values_(shared),
      scales_((shared + k_tiles * 2 * layout.cols()).as<float>()),
      sums_(scales_ + 4 * k_tiles),
      b_(k.variables<uint32_t>(layout.span() / (is_e4m3(layout) ? 2 : 4))),
      context_(DecodeContext::with_staged_codebook(k, layout.format(), shared + activation_bytes(layout, k_tiles),
                                                   codebook_copies(layout, k_tiles))) {}

// The 16 bytes for columns 16 * index on of a span. The eight chunks of one index fill the banks once, in an order
// that also keeps the chunks that a half warp stores apart.
Bytes TileDot::chunk(U32 k_tile, U32 span, U32 index, U32 is_low) const {
  const U32 place = (span % 2 * 4 + span / 2 + is_low * 2) ^ index;
  return values_ + (index * 8 + place) * 16 + k_tile * (2 * layout_.cols());
}

void TileDot::stage(U32 run, const Vals<float>& values, Bool in_range) const {
  const int runs_a_span = layout_.span() / kRun;
  const U32 span = run / runs_a_span;  // counted along the whole row
  const U32 within = run % runs_a_span;
  if (is_e4m3(layout_)) return stage_halves(span, within, values, in_range);
  if (layout_.format().is_dense()) {  // [k tile][step][span][4]
    const Ptr<float> at = values_.as<float>() + (span / 4 * layout_.cols() + within * 32 + span % 4 * 4);
    return k_->when(in_range, [&] {
      at.store(slice(values, 0, 4));
      (at + 16).store(slice(values, 4, 4));
    });
  }

  // Magnitudes are compared as integers so that a NaN wins, and reaches the result through the scale.
  U32 largest = std::bit_cast<uint32_t>(1e-30F);
  for (const F32& v : values) largest = max(largest, bitcast<uint32_t>(v) & 0x7FFFFFFF);
  const F32 scale = bitcast<float>(warp_max(largest, {runs_a_span})) * (1 / kLargestStep);
  Vals<uint32_t> steps;
  U32 total = -kRun * std::bit_cast<uint32_t>(kRoundingBias);
  for (const F32& v : values) {
    steps.push_back(bitcast<uint32_t>(fma(v, reciprocal(scale), kRoundingBias)));
    total = total + steps.back();
  }
  const int runs_a_group = layout_.group_cols() / kRun;
  const F32 group_sum = convert<float>(bitcast<int32_t>(warp_sum(total, {runs_a_group})));
  Vals<uint32_t> high;
  Vals<uint32_t> low;
  for (int i = 0; i < kRun; i += 4) {
    if (layout_.pairs_in_halves()) std::swap(steps[i + 1], steps[i + 2]);
    const U32 first = permute(steps[i], steps[i + 1], 0x5140);
    const U32 second = permute(steps[i + 2], steps[i + 3], 0x5140);
    high.push_back(permute(first, second, 0x7632));
    low.push_back(permute(first, second, 0x5410) ^ 0x80808080U);
  }
  const auto place = [&](int is_low) {
    return (chunk(span / 4, span % 4, within / 2, is_low) + within % 2 * kRun).as<uint32_t>();
  };
  k_->when(in_range, [&] {
    place(0).store(high);
    place(1).store(low);
  });
  const Ptr<float> scale_at = scales_ + span;
  const Ptr<float> sum_at = sums_ + run / runs_a_group;
  k_->when(in_range & (within == 0), [&] { scale_at.store(scale); });
  k_->when(in_range & (run % runs_a_group == 0), [&] { sum_at.store(group_sum); });
}

// A run's eight values take the place of the high or the low bytes of sixteen.
void TileDot::stage_halves(U32 span, U32 within, const Vals<float>& values, Bool in_range) const {
  const HalfRange range(warp_max(bitcast<uint32_t>(max_magnitude(values)), {layout_.span() / kRun}));
  Vals<uint32_t> pairs;
  for (int i = 0; i < kRun; i += 2) {
    pairs.push_back(bitcast<uint32_t>(pack_f16(values[i] * range.scale, values[i + 1] * range.scale)));
  }
  const Bytes place = chunk(span / 4, span % 4, within / 2, within % 2);
  const Ptr<float> scale_at = scales_ + span;
  k_->when(in_range, [&] { place.as<uint32_t>().store(pairs); });
  k_->when(in_range & (within == 0), [&] { scale_at.store(range.factor); });
}

std::array<F32, 2> TileDot::multiply(Bytes tile, U32 k_tile) const {
  if (is_e4m3(layout_)) return multiply_e4m3(tile, k_tile);
  if (layout_.format().is_dense()) return multiply_floats(tile, k_tile);
  const U32 g = k_->lane() / 4;
  const U32 t = k_->lane() % 4;
  std::vector<Bytes> chunks;
  for (int i = 0; i < layout_.span() / 16; ++i) chunks.push_back(chunk(k_tile, t, i, g % 2));
  k_->when(g / 2 == t, [&] {
    for (int i = 0; i < std::ssize(chunks); ++i) assign(slice(b_, 4 * i, 4), chunks[i].as<uint32_t>().load(4));
  });

  const Format& f = layout_.format();
  TileReader reader(layout_, tile, k_->lane(), context_.holding_tables(*k_));
  const Vals<uint32_t> b = read(b_);
  const Vals<float> sums = (sums_ + (k_tile * 4 + t) * layout_.groups()).load(layout_.groups());
  const auto byte_factor = [&](int half) { return 1 << reader[half].bytes(0).first; };
  const bool has_offsets = f.min && !f.has_zero_points;
  std::array<F32, 2> scaled{};
  std::array<F32, 2> offsets{};
  for (int group = 0; group < layout_.groups(); ++group) {
    const int first = group * layout_.group_cols();
    auto c = FragmentC<int32_t>::zeros(8);
    for (int column = first; column < first + layout_.group_cols(); column += 8) {
      std::array<Vals<uint32_t>, 4> terms;
      for (int i = 0; i < 4; ++i) terms[i] = reader[i % 2].byte_terms(column + i / 2 * 4);
      for (size_t term = 0; term < terms[0].size(); ++term) {
        const FragmentA codes({terms[0][term], terms[1][term], terms[2][term], terms[3][term]}, ir::MmaKind::u8_s8);
        c = mma(codes, FragmentB(slice(b, column / 4, 2), ir::MmaKind::u8_s8), c);
      }
    }
    for (int half = 0; half < 2; ++half) {
      F32 dot = convert<float>(fma(c[{8 * half, 0}], 256, c[{8 * half, 1}]));
      const int bias = terms_bias(f.code) * byte_factor(half);
      if (bias != 0) dot = fma(sums[group], static_cast<float>(-bias), dot);
      if (f.has_zero_points) {
        const F32 sum = sums[group] * static_cast<float>(-byte_factor(half));
        dot = fma(sum, reader[half].factor(f.min, first).value(), dot);
      }
      scaled[half] = fma(reader[half].factor(f.scale, first).raw, dot, scaled[half]);
      if (has_offsets) offsets[half] = fma(reader[half].factor(f.min, first).value(), sums[group], offsets[half]);
    }
  }
  const F32 x_scale = (scales_ + (k_tile * 4 + t)).load();
  for (int half = 0; half < 2; ++half) {
    const float unit = f.code.unit * reader[half].factor(f.scale, 0).unit / static_cast<float>(byte_factor(half));
    F32 total = scaled[half] * (reader[half].outer_scale() * unit);
    if (has_offsets) total = fma(offsets[half], reader[half].outer_min(), total);
    scaled[half] = total * x_scale;
  }
  return scaled;
}

std::array<F32, 2> TileDot::multiply_e4m3(Bytes tile, U32 k_tile) const {
  invariant(layout_.groups() == 1, "a span of E4M3 has one scale");
  const U32 t = k_->lane() % 4;
  std::vector<Bytes> chunks;
  for (int i = 0; i < layout_.span() / kRun; ++i) chunks.push_back(chunk(k_tile, t, i / 2, i % 2));
  k_->when(k_->lane() / 4 == 2 * t, [&] {
    for (int i = 0; i < std::ssize(chunks); ++i) assign(slice(b_, 4 * i, 4), chunks[i].as<uint32_t>().load(4));
  });

  TileReader reader(layout_, tile, k_->lane(), context_);
  const Vals<uint32_t> b = read(b_);
  auto c = FragmentC<>::zeros(8);
  for (int column = 0; column < layout_.span(); column += 4) {
    Vals<uint32_t> codes;
    for (int i = 0; i < 4; ++i) codes.push_back(bitcast<uint32_t>(reader[i % 2].e4m3_pair(column + i / 2 * 2)));
    c = mma(FragmentA(codes), FragmentB(slice(b, column / 2, 2)), c);
  }
  const F32 x_scale = (scales_ + (k_tile * 4 + t)).load() * kE4m3Unit;
  return {c[{0, 0}] * x_scale * reader[0].scale(0), c[{8, 0}] * x_scale * reader[1].scale(0)};
}

std::array<F32, 2> TileDot::multiply_floats(Bytes tile, U32 k_tile) const {
  TileReader reader(layout_, tile, k_->lane(), context_);
  const Ptr<float> first = values_.as<float>() + (k_tile * layout_.cols() + k_->lane() % 4 * 4);
  std::vector<int> columns(layout_.span());
  std::iota(columns.begin(), columns.end(), 0);
  Vals<float> x;
  for (int step = 0; step < layout_.span() / 4; ++step) {
    for (const F32& value : (first + 16 * step).load(4)) x.push_back(value);
  }
  return {reader[0].add_dot(0.0F, columns, x), reader[1].add_dot(0.0F, columns, x)};
}

}  // namespace bitmill::gpu
