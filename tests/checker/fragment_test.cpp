// Fragments put each element where its row and column say, whichever way it came into the registers.
#include "gpu/lang/fragment.h"

#include "base/half.h"
#include "checker/bench.h"

namespace bitmill::gpu {
namespace {

constexpr int kSide = 32;  // of the one matrix that every operand is cut from

int element(int line, int column) { return (line * 5 + column * column + line * column) % 7 - 3; }

using Compute = std::function<FragmentC<>(U32 lane, const TileAddress& at)>;

void expect_result(const Compute& compute, int columns, const std::function<int(int row, int column)>& expected) {
  Words input(kSide * kSide / 2);
  for (int i = 0; i < kSide * kSide; ++i) {
    input[i / 2] |= uint32_t{float_to_f16(static_cast<float>(element(i / kSide, i % kSide)))} << i % 2 * 16;
  }
  const Kernel kernel = build(kH100, 32, [&](KernelBuilder& k) {
    const Ptr<uint32_t> tile = k.shared<uint32_t>(kSide * kSide / 2);
    (tile + k.lane() * (kSide / 2)).store((in(k) + k.lane() * (kSide / 2)).load(kSide / 2));
    k.sync_warp();
    const FragmentC c =
        compute(k.lane(), [&](U32 line, U32 column) { return bytes(tile) + (line * kSide + column) * 2; });
    const FragmentLane lane(k.lane());
    for (const Cell cell : c.cells()) {
      const U32 index = (lane.row() + cell.row) * columns + lane.column() + cell.column;
      (out(k) + index).store(bitcast<uint32_t>(convert<int32_t>(c[cell])));
    }
  });
  const Words got = Bench(input, kFragmentRows * columns).run({kernel});
  for (int i = 0; i < std::ssize(got); ++i)
    ASSERT_EQ(static_cast<int>(got[i]), expected(i / columns, i % columns)) << i;
}

int sum_over(int depth, const std::function<int(int)>& term) {
  int sum = 0;
  for (int k = 0; k < depth; ++k) sum += term(k);
  return sum;
}

TileAddress below(const TileAddress& at) {
  return [at](U32 line, U32 column) { return at(line + 16, column); };
}

TEST(Fragments, MultiplyOperandsOfEitherOrder) {
  for (const Major a : {Major::k, Major::mn}) {
    for (const Major b : {Major::k, Major::mn}) {
      const auto product = [&](U32 lane, const TileAddress& at) {
        return mma(load_a(lane, a, at), load_b(lane, b, below(at)), FragmentC<>::zeros(16));
      };
      expect_result(product, 16, [&](int m, int n) {
        return sum_over(16, [&](int k) {
          return (a == Major::k ? element(m, k) : element(k, m)) *
                 (b == Major::k ? element(16 + n, k) : element(16 + k, n));
        });
      });
    }
  }
}

TEST(Fragments, LoadTwoProductsAtOnce) {
  const auto product = [](U32 lane, const TileAddress& at) {
    const std::array<FragmentB, 2> b = load_two_b(lane, below(at));
    const FragmentA second = load_a(lane, Major::k, [&](U32 line, U32 column) { return at(line, column + 16); });
    return mma(second, b[1], mma(load_a(lane, Major::k, at), b[0], FragmentC<>::zeros(8)));
  };
  expect_result(product, 8,
                [](int m, int n) { return sum_over(32, [&](int k) { return element(m, k) * element(16 + n, k); }); });
}

TEST(Fragments, SumsBecomeOperands) {
  const auto product = [](U32 lane, const TileAddress& at) {
    const FragmentC left = to_c(load_a(lane, Major::k, at));
    const FragmentC right = to_c(load_a(lane, Major::k, below(at)));
    return mma(to_a(left)[0], transposed_to_b(right, 8), FragmentC<>::zeros(8));
  };
  expect_result(product, 8,
                [](int m, int n) { return sum_over(16, [&](int k) { return element(m, k) * element(24 + n, k); }); });
}

TEST(FragmentsDeathTest, RefuseOperandsThatDoNotFit) {
  const FragmentA a{Vals<uint32_t>(4)};
  EXPECT_DEATH(mma(a, FragmentB(Vals<uint32_t>(4)), FragmentC<>::zeros(8)), "different widths");
  EXPECT_DEATH(mma(a, FragmentB(Vals<uint32_t>(2), ir::MmaKind::bf16), FragmentC<>::zeros(8)), "different types");
}

}  // namespace
}  // namespace bitmill::gpu
