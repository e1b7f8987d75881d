// Gathering the columns of a matmul's input, and summing their squares.
#include "selftest/cases/cases.h"

namespace bitmill::selftest {
namespace {

constexpr int64_t kTokens = 5, kCols = 300, kExperts = 4, kSlots = 3;

enum class Rows { dense, by_token, by_pair };

struct ColumnInputs {
  Tensor x;
  Tensor ids;
  int64_t experts = 1;

  /// The last expert gets no pair.
  ColumnInputs(Rig& rig, Rows rows, bool bad_id) {
    rig.place(rows == Rows::by_token ? Placement::misaligned : Placement::strided);
    x = rig.normal(DType::f32, rows == Rows::by_pair ? kTokens * kSlots : kTokens, kCols);
    if (rows == Rows::dense) return;
    std::vector<int32_t> chosen(kTokens * kSlots);
    for (int32_t& id : chosen) id = static_cast<int32_t>(rig.random().below(kExperts - 1));
    if (bad_id) chosen[4] = kExperts;
    ids = rig.ints(kTokens, chosen);
    experts = kExperts;
  }
};

void gather(Rig& rig, Rows rows, bool out_of_range) {
  const ColumnInputs in(rig, rows, out_of_range);
  std::vector<int32_t> order;
  for (int64_t expert = 0; expert < in.experts; ++expert) {
    for (const int32_t column : rig.random().permutation(kCols)) order.push_back(column);
  }
  if (out_of_range && !in.ids) order[7] = kCols;
  const GatherColumns op{in.x, in.ids, rig.ints(in.experts, order),
                         rig.output(DType::f32, InputPairs(in.x, in.ids).count, kCols)};
  out_of_range ? rig.run_faulting(op) : rig.run(op);
  rig.expect("y", op.y, kExact);
}

void sum_squares(Rig& rig, Rows rows, bool out_of_range) {
  const ColumnInputs in(rig, rows, out_of_range);
  const SumSquares op{in.x, in.ids, rig.writable(rig.normal(DType::f32, in.experts, kCols, 1, 9)),
                      rig.writable(rig.ints(1, std::vector<int32_t>(in.experts, 2)))};
  out_of_range ? rig.run_faulting(op) : rig.run(op);
  rig.expect("sums", op.sums, kF32Rounding);
  rig.expect("counts", op.counts, kExact);
}

}  // namespace

void add_column_cases(std::vector<Case>& cases) {
  const auto add = [&](const char* name, void (*body)(Rig&, Rows, bool), Rows rows, bool out_of_range) {
    constexpr std::array kRowNames{"dense", "by_token", "by_pair"};
    cases.push_back(
        {fmt::format("{}/{}/", name, kRowNames[static_cast<size_t>(rows)]) + tag(out_of_range, "out_of_range"),
         Cost::tiny, [=](Rig& rig) { body(rig, rows, out_of_range); }, out_of_range});
  };
  for (const Rows rows : {Rows::dense, Rows::by_token, Rows::by_pair}) {
    add("gather_columns", gather, rows, false);
    add("sum_squares", sum_squares, rows, false);
  }
  add("gather_columns", gather, Rows::dense, true);
  add("gather_columns", gather, Rows::by_token, true);
  add("sum_squares", sum_squares, Rows::by_token, true);
}

}  // namespace bitmill::selftest
