// Lookups. Decoding a whole table exactly shows that a back end's repacking loses no bit.
#include <algorithm>
#include <limits>

#include "base/sizes.h"
#include "selftest/cases/cases.h"

namespace bitmill::selftest {
namespace {

using enum DType;
using enum Placement;
using enum Residence;

enum class Ids { none, valid, earlier, out_of_range };

struct EmbedSpec {
  std::string format;
  int64_t rows = 0;
  int64_t cols = 0;
  Ids ids = Ids::none;
  int64_t count = 0;
  DType y = f32;
  Residence residence = prepared;
  Placement placement = plain;
  float scale = 1;
  int64_t experts = 1;
  Sizes sizes = Sizes::usual;
};

std::string tag(Ids ids) { return std::array{"all/", "", "earlier/", "out_of_range/"}.at(static_cast<size_t>(ids)); }

/// The first is the last row. Every other one is special, if `kind` has such.
std::vector<int32_t> make_ids(Ids kind, int64_t count, int64_t rows, Random& random) {
  const auto end = static_cast<int32_t>(rows);
  const std::array invalid{end, -1, std::numeric_limits<int32_t>::max(), std::numeric_limits<int32_t>::min()};
  std::vector<int32_t> ids(count, end - 1);
  for (size_t i = 1; i < ids.size(); ++i) {
    ids[i] = random.below(rows);
    if (i % 2 == 1 && kind == Ids::out_of_range) ids[i] = invalid[i / 2 % invalid.size()];
    if (i % 2 == 1 && kind == Ids::earlier) ids[i] = -1 - random.below(count);
  }
  return ids;
}

void run_lookup(Rig& rig, const Op& op, Ids ids) { ids == Ids::out_of_range ? rig.run_faulting(op) : rig.run(op); }

Case embed_case(const EmbedSpec& s) {
  const int64_t count = s.ids == Ids::none ? s.rows : s.count;
  const auto body = [s, count](Rig& rig) {
    rig.place(s.placement);
    Embed op{.table = rig.weights({{{s.format, s.rows}}, s.cols, s.experts, false, s.sizes}, s.residence),
             .scale = s.scale};
    op.table.expert = s.experts - 1;
    op.y = rig.output(s.y, count, s.cols);
    if (s.ids != Ids::none) op.ids = rig.ints(1, make_ids(s.ids, count, s.rows, rig.random()));
    if (s.ids == Ids::earlier) op.earlier = rig.ints(1, make_ids(Ids::valid, count, s.rows, rig.random()));
    run_lookup(rig, op, s.ids);
    // A narrow scale times a code fits in an f32, so the order of the operations cannot matter. A wide one rounds.
    const Encoding scales = format_named(s.format).scale.encoding;
    const bool rounds = scales == Encoding::f32 || scales == Encoding::e4m3 || s.scale != 1;
    rig.expect("y", op.y, rounds ? kF32Rounding : kExact);
  };
  return {fmt::format("embed/{}/m{}/n{}/k{}/{}/", s.format, count, s.rows, s.cols, name_of(s.y)) + tag(s.ids) +
              selftest::tag(s.scale != 1, "scaled") + selftest::tag(s.experts > 1, "view") +
              selftest::tag(s.sizes != Sizes::usual, "range_by_row") + selftest::tag(s.residence) +
              selftest::tag(s.placement),
          cost_of(kWorkPerValue * (count + s.rows) * s.cols), body, s.ids == Ids::out_of_range};
}

Case gather_case(int64_t count, int64_t cols, DType x, DType y, Placement placement, Ids ids = Ids::valid) {
  constexpr int64_t kRows = 11;
  const auto body = [=](Rig& rig) {
    rig.place(placement);
    const GatherRows op{rig.normal(x, kRows, cols), rig.ints(1, make_ids(ids, count, kRows, rig.random())),
                        rig.output(y, count, cols)};
    run_lookup(rig, op, ids);
    rig.expect("y", op.y, kExact);
  };
  return {fmt::format("gather/m{}/d{}/", count, cols) + selftest::tag(x, y) + tag(ids) + selftest::tag(placement),
          cost_of(10 * kWorkPerValue * count * cols), body, ids == Ids::out_of_range};
}

/// Both an index beyond `earlier` and an id within it can be out of range.
void embed_bad_earlier(Rig& rig) {
  const Embed op{.table = rig.weights({{{"Q8_0", 20}}, 64}),
                 .ids = rig.ints(1, std::array{-1, -2, -3, -4, 5}),
                 .y = rig.output(f32, 5, 64),
                 .earlier = rig.ints(1, std::array{7, 20, -1})};
  rig.run_faulting(op);
  rig.expect("y", op.y, kExact);
}

}  // namespace

Case draw_embed_case(Chooser& choose) {
  const Format& format = draw_format(choose);
  return embed_case({.format = format.name,
                     .rows = choose.size(100),
                     .cols = format.block * choose.size(2048 / format.block),
                     .ids = choose.among({Ids::none, Ids::valid, Ids::earlier, Ids::out_of_range}),
                     .count = 1 + choose.size(40),
                     .y = draw_type(choose),
                     .residence = choose.among({prepared, borrowed}),
                     .placement = draw_placement(choose),
                     .scale = choose.among({1.0F, 1.0F, -3.7F}),
                     .experts = choose.among({1, 1, 3})});
}

void add_embed_cases(std::vector<Case>& cases) {
  std::vector<EmbedSpec> specs;
  for (const Format& format : typical_formats()) {
    for (const int64_t cols : tile_widths(format)) specs.push_back({format.name, 19, cols});
  }
  for (const char* format : {"F32", "BF16", "Q5_1", "Q3_K", "Q4_K", "IQ4_XS", "MXFP4", "mlx-3-g64-f16", "mlx-nvfp4"}) {
    specs.push_back({format, 19, 512, Ids::valid, 5, f32, borrowed, misaligned});
  }
  specs.insert(specs.end(), {
                                {"Q4_K", 300, 512, Ids::valid, 1},
                                {"Q6_K", 100, 256, Ids::valid, 37, f16, prepared, strided, 22.627F},
                                {"mlx-4-g64-bf16", 100, 576, Ids::valid, 9, bf16, prepared, misaligned},
                                {"F16", 100, 77, Ids::earlier, 9},
                                {"Q8_0", 100, 96, Ids::earlier, 9},
                                {"Q8_0", 100, 96, Ids::out_of_range, 9},
                                {"Q4_0", 100, 96, Ids::out_of_range, 9, f16, borrowed},
                                {"Q4_0", 21, 96, Ids::none, 0, f32, prepared, plain, 1, 3},
                                {"Q4_0", 21, 96, Ids::none, 0, f32, borrowed, plain, 1, 3},
                                {"Q4_K", 19, 512, Ids::none, 0, f32, prepared, plain, 1, 1, Sizes::by_row},
                                {"BF16", 19, 512, Ids::none, 0, f32, prepared, plain, 1, 1, Sizes::by_row},
                                {"Q8_0", 70001, 32},
                                {"Q4_K", 520, 4096},
                            });
  for (const EmbedSpec& spec : specs) cases.push_back(embed_case(spec));
  cases.push_back({"embed/Q8_0/earlier/out_of_range/", Cost::tiny, embed_bad_earlier, true});

  cases.push_back(gather_case(1, 4096, f32, f32, plain));
  cases.push_back(gather_case(7, 301, f32, f16, misaligned));
  cases.push_back(gather_case(40, 64, bf16, f32, strided));
  cases.push_back(gather_case(9, 64, f32, f32, plain, Ids::out_of_range));
  cases.push_back(gather_case(65600, 8, f16, f16, plain));
}

}  // namespace bitmill::selftest
