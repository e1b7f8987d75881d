// Adapters chosen by row.
#include <algorithm>

#include "selftest/cases/cases.h"

namespace bitmill::selftest {
namespace {

using enum DType;
using enum Placement;

constexpr int64_t kAdapters = 3;

enum class Ending { plain, biased, gated, accumulated };

LowRank make_op(Rig& rig, std::span<const int32_t> adapters, int64_t rank, const std::vector<int32_t>& ends,
                Ending ending) {
  const int64_t rows = std::ssize(adapters);
  const int64_t cols = ends.back();
  LowRank op{.sums = rig.normal(f32, rows, cols),
             .reduced = rig.normal(f32, rows, std::ssize(ends) * kAdapters * rank),
             .expansion = rig.normal(f32, kAdapters * rank, cols, 0.25F),
             .adapters = rig.ints(1, adapters),
             .rank = rank,
             .activation = ending == Ending::gated ? Activation::silu : Activation::none,
             .gated = ending == Ending::gated,
             .accumulate = ending == Ending::accumulated};
  std::ranges::copy(ends, op.part_ends.begin());
  op.y = op.accumulate ? rig.writable(rig.normal(f32, rows, cols)) : rig.output(f32, rows, op.gated ? cols / 2 : cols);
  if (ending != Ending::plain) op.bias = rig.normal(f32, 1, op.y.cols);
  if (op.gated) op.up_bias = rig.normal(f32, 1, op.y.cols);
  return op;
}

Case low_rank_case(int64_t rows, int64_t rank, const std::vector<int32_t>& ends, Ending ending, Placement placement) {
  const auto body = [=](Rig& rig) {
    std::vector<int32_t> adapters(rows);
    for (int64_t row = 0; row < rows; ++row) adapters[row] = static_cast<int32_t>((row / 2 + 2) % (kAdapters + 1) - 1);
    rig.place(placement);
    const LowRank op = make_op(rig, adapters, rank, ends, ending);
    rig.run(op);
    rig.expect("y", op.y, kF32Tolerance);
  };
  constexpr std::array kEndings{"plain", "biased", "gated", "accumulated"};
  return {fmt::format("low_rank/m{}/r{}/n{}/{}/{}", rows, rank, ends.back(), kEndings[static_cast<size_t>(ending)],
                      tag(placement)),
          Cost::tiny, body};
}

void low_rank_fault(Rig& rig) {
  const LowRank op = make_op(rig, std::array<int32_t, 3>{0, kAdapters, -7}, 4, {9}, Ending::plain);
  rig.run_faulting(op);
  rig.expect("y", op.y, kF32Tolerance);
}

}  // namespace

void add_low_rank_cases(std::vector<Case>& cases) {
  cases.push_back(low_rank_case(1, 16, {200, 264, 328}, Ending::biased, plain));
  cases.push_back(low_rank_case(1, 32, {300, 600}, Ending::gated, plain));
  cases.push_back(low_rank_case(9, 44, {35, 70}, Ending::gated, misaligned));
  cases.push_back(low_rank_case(1100, 8, {21}, Ending::accumulated, strided));  // a block has several rows
  cases.push_back({"low_rank/fault/", Cost::tiny, low_rank_fault, true});
}

}  // namespace bitmill::selftest
