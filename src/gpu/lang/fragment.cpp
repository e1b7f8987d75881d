#include "gpu/lang/fragment.h"

namespace bitmill::gpu {
namespace {

using ir::MmaKind;

U32 pack(F32 low, F32 high, MmaKind kind) {
  invariant(kind <= MmaKind::bf16, "sums round to 16-bit operands only");
  return kind == MmaKind::bf16 ? pack_bf16(low, high) : bitcast<uint32_t>(pack_f16(low, high));
}

template <class T, class Multiply>
FragmentC<T> by_blocks(const FragmentA& a, const FragmentB& b, FragmentC<T> c, Multiply multiply, Where where) {
  invariant(a.kind() == b.kind(), "the operands of a product have different types", where);
  invariant((a.kind() == MmaKind::u8_s8) == std::is_integral_v<T>, "bytes sum in s32, and all else in f32", where);
  invariant(b.columns() == c.columns(), "B and C have different widths", where);
  for (int n = 0; n < c.columns(); n += 8) {
    c.place(n, FragmentC<T>(multiply(slice(b.registers(), n / 4, 2), c.column_range(n, 8).registers())));
  }
  return c;
}

// Lane 8 i + r points ldmatrix at line r of block i. The four blocks of a 16x16 tile go either way round.
Bytes down_first(U32 lane, const TileAddress& at) { return at(lane % 16, lane / 16 * 8); }
Bytes across_first(U32 lane, const TileAddress& at) { return at(lane % 8 + lane / 16 * 8, lane / 8 % 2 * 8); }

}  // namespace

FragmentA::FragmentA(Vals<uint32_t> registers, MmaKind kind, Where where)
    : registers_(std::move(registers)), kind_(kind) {
  invariant(registers_.size() == 4, "an A fragment has four registers", where);
}

FragmentB::FragmentB(Vals<uint32_t> registers, MmaKind kind, Where where)
    : registers_(std::move(registers)), kind_(kind) {
  invariant(!registers_.empty() && registers_.size() % 2 == 0, "a B fragment has two registers for 8 columns", where);
}

VarFragmentC::VarFragmentC(KernelBuilder& k, const FragmentC<>& initial) : SumsLayout(Vars<float>()) {
  for (const F32& v : initial.registers()) registers_.push_back(k.variable(v));
}

FragmentC<> mma(const FragmentA& a, const FragmentB& b, const FragmentC<>& c, Where where) {
  const auto multiply = [&](const Vals<uint32_t>& block, const Vals<float>& sums) {
    return mma(a.registers(), block, sums, a.kind(), where);
  };
  return by_blocks(a, b, c, multiply, where);
}

FragmentC<int32_t> mma(const FragmentA& a, const FragmentB& b, const FragmentC<int32_t>& c, Where where) {
  const auto multiply = [&](const Vals<uint32_t>& block, const Vals<int32_t>& sums) {
    return mma(a.registers(), block, sums, where);
  };
  return by_blocks(a, b, c, multiply, where);
}

void wgmma(const VarFragmentC& sums, const FragmentA& a, const SwizzledTile& b, Bool accumulate, Where where) {
  wgmma(sums.registers(), a.registers(), b, a.kind(), accumulate, where);
}

std::vector<FragmentA> to_a(const FragmentC<>& c, MmaKind kind) {
  invariant(c.columns() % kFragmentDepth == 0, "sums become operands 16 columns at a time");
  std::vector<FragmentA> steps;
  for (int first = 0; first < c.columns(); first += kFragmentDepth) {
    Vals<uint32_t> registers;
    for (const int column : {first, first + 8}) {
      for (const int row : kCellRows) registers.push_back(pack(c[{row, column}], c[{row, column + 1}], kind));
    }
    steps.emplace_back(std::move(registers), kind);
  }
  return steps;
}

FragmentB transposed_to_b(const FragmentC<>& c, int row, MmaKind kind) {
  invariant(c.columns() == kFragmentDepth, "sums become operands 16 columns at a time");
  return FragmentB({pack(c[{row, 0}], c[{row, 1}], kind), pack(c[{row, 8}], c[{row, 9}], kind)}, kind);
}

FragmentC<> to_c(const FragmentA& a) {
  invariant(a.kind() <= MmaKind::bf16, "bytes do not lie as sums do");
  Vals<float> values;
  for (const U32& pair : a.registers()) {
    for (const int half : {0, 1}) values.push_back((a.kind() == MmaKind::bf16 ? unpack_bf16 : unpack_f16)(pair, half));
  }
  return FragmentC<>(std::move(values));
}

FragmentA load_a(U32 lane, Major major, const TileAddress& at, MmaKind kind, Where where) {
  const bool transposed = major == Major::mn;
  return FragmentA(load_matrices((transposed ? across_first : down_first)(lane, at), 4, transposed, where), kind);
}

FragmentB load_b(U32 lane, Major major, const TileAddress& at, MmaKind kind, Where where) {
  const bool transposed = major == Major::mn;
  return FragmentB(load_matrices((transposed ? down_first : across_first)(lane, at), 4, transposed, where), kind);
}

std::array<FragmentB, 2> load_two_b(U32 lane, const TileAddress& at, MmaKind kind, Where where) {
  const Vals<uint32_t> blocks = load_matrices(at(lane % 8, lane / 8 * 8), 4, false, where);
  return {FragmentB(slice(blocks, 0, 2), kind), FragmentB(slice(blocks, 2, 2), kind)};
}

}  // namespace bitmill::gpu
