#include "gpu/checker/decode.h"

#include <algorithm>
#include <map>

#include "gpu/checker/lanes.h"

namespace bitmill::gpu::checker {
namespace {

using ir::Inst;
using ir::Op;
using ir::Type;
using ir::Value;

int rows_of(Type type) { return has_two_rows(type) ? 2 : 1; }

void pair_branches(DecodedKernel& kernel) {
  std::vector<int> open;
  for (int i = 0; i < std::ssize(kernel.ir.code); ++i) {
    const Op op = kernel.ir.code[i].op;
    if (op == Op::begin_else || op == Op::end_if || op == Op::end_loop) {
      kernel.operands[open.back()].partner = i;
      if (op == Op::end_loop) kernel.operands[i].partner = open.back();
      open.pop_back();
    }
    if (op == Op::begin_if || op == Op::begin_else || op == Op::begin_loop) open.push_back(i);
  }
}

/// For each instruction, the registers that are dead after it. One made outside a loop and used inside outlives it.
std::vector<std::vector<int>> find_deaths(const DecodedKernel& kernel) {
  const std::vector<Inst>& code = kernel.ir.code;
  std::vector<int> birth(kernel.ir.registers.size(), -1);
  std::vector<int> death(birth.size(), -1);
  std::vector<int> loops;
  for (int i = 0; i < std::ssize(code); ++i) {
    const auto mention = [&](const Value& v) {
      if (v.is_constant()) return;
      if (birth[v.reg] < 0) birth[v.reg] = i;
      const auto loop = std::ranges::upper_bound(loops, birth[v.reg]);
      death[v.reg] = std::max(death[v.reg], loop == loops.end() ? i : kernel.operands[*loop].partner);
    };
    std::ranges::for_each(code[i].src, mention);
    std::ranges::for_each(code[i].dst, mention);
    if (code[i].op == Op::begin_loop) loops.push_back(i);
    if (code[i].op == Op::end_loop) loops.pop_back();
  }
  std::vector<std::vector<int>> deaths(code.size());
  for (int reg = 0; reg < std::ssize(death); ++reg) {
    if (death[reg] >= 0) deaths[death[reg]].push_back(reg);
  }
  return deaths;
}

/// Dead registers' rows are used again, which keeps a warp's file small enough for the CPU's nearest cache.
void place_registers(DecodedKernel& kernel) {
  constexpr uint32_t kNowhere = ~0U;
  const std::vector<std::vector<int>> deaths = find_deaths(kernel);
  std::vector<uint32_t> offsets(kernel.ir.registers.size(), kNowhere);
  std::map<Value, uint32_t> constants;
  std::array<std::vector<uint32_t>, 3> vacant;  // by the number of rows

  const auto extend = [&](Type type) {
    return std::exchange(kernel.register_words, kernel.register_words + rows_of(type) * kWarpSize);
  };
  const auto place = [&](const Value& v) {
    if (v.is_constant()) {
      if (!constants.contains(v)) constants[v] = kernel.constants.emplace_back(extend(v.type), v).first;
      return constants[v];
    }
    if (offsets[v.reg] != kNowhere) return offsets[v.reg];
    std::vector<uint32_t>& fitting = vacant[rows_of(v.type)];
    if (fitting.empty()) fitting.push_back(extend(v.type));
    offsets[v.reg] = fitting.back();
    fitting.pop_back();
    return offsets[v.reg];
  };
  for (size_t i = 0; i < deaths.size(); ++i) {
    for (const Value& v : kernel.ir.code[i].src) kernel.operands[i].src.push_back(place(v));
    for (const Value& v : kernel.ir.code[i].dst) kernel.operands[i].dst.push_back(place(v));
    for (const int reg : deaths[i]) vacant[rows_of(kernel.ir.registers[reg])].push_back(offsets[reg]);
  }
  extend(Type::u32);  // a u64 op reads a row past its u32 sources
}

/// A wgmma's sums may be neither read nor written while it runs, and its A fragment may not be written.
void mark_wgmma_registers(DecodedKernel& kernel) {
  std::map<int, int> numbers;
  for (size_t i = 0; i < kernel.ir.code.size(); ++i) {
    const Inst& inst = kernel.ir.code[i];
    if (inst.op != Op::wgmma) continue;
    std::vector<Value> used = inst.dst;
    used.insert(used.end(), inst.src.begin(), inst.src.begin() + 4);
    for (const Value& v : used) {
      if (v.is_constant()) continue;
      kernel.operands[i].wgmma_registers.push_back(numbers.emplace(v.reg, numbers.size()).first->second);
    }
  }
  kernel.wgmma_register_count = static_cast<int>(numbers.size());
  for (size_t i = 0; i < kernel.ir.code.size(); ++i) {
    const Inst& inst = kernel.ir.code[i];
    const auto touch = [&](const Value& v) {
      if (numbers.contains(v.reg)) kernel.operands[i].wgmma_registers.push_back(numbers[v.reg]);
    };
    if (inst.op != Op::wgmma) std::ranges::for_each(inst.dst, touch);
    if (inst.op == Op::read) touch(inst.src[0]);
  }
}

int shared_write_bytes(const Inst& inst) {
  if (inst.op == Op::mbarrier_init || inst.op == Op::simd_store) return 8;
  const bool writes = (inst.op == Op::store || inst.op == Op::atomic_add) && inst.src[0].type != Type::u64;
  return writes ? inst.element_bytes * static_cast<int>(inst.src.size() - 1) : 16;
}

}  // namespace

DecodedKernel::DecodedKernel(ir::Kernel kernel)
    : ir(std::move(kernel)), steps(ir.code.size() + 1), operands(ir.code.size()) {
  pair_branches(*this);
  place_registers(*this);
  mark_wgmma_registers(*this);
  for (size_t i = 0; i < ir.code.size(); ++i) {
    const Inst& inst = ir.code[i];
    narrowest_shared_write = std::min(narrowest_shared_write, shared_write_bytes(inst));
    has_async_copies = has_async_copies || inst.op == Op::copy_async;
    const LaneFunction function = lane_function(inst);
    if (function == nullptr) continue;
    (operands[i].wgmma_registers.empty() ? steps[i].function : operands[i].function) = function;
    steps[i].result = operands[i].dst[0];
    std::ranges::copy(operands[i].src, steps[i].sources.begin());
  }
}

}  // namespace bitmill::gpu::checker
