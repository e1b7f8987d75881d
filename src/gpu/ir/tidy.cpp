#include <algorithm>
#include <numeric>
#include <tuple>

#include "gpu/ir/ir.h"

namespace bitmill::gpu::ir {
namespace {

using Writers = std::vector<std::vector<int>>;  // for each register, the instructions that write it

Writers find_writers(const Kernel& kernel) {
  Writers writers(kernel.registers.size());
  for (int i = 0; i < std::ssize(kernel.code); ++i) {
    for (const Value& v : kernel.code[i].dst) writers[v.reg].push_back(i);
  }
  return writers;
}

void drop_dead_code(Kernel& kernel) {
  const Writers writers = find_writers(kernel);
  std::vector<bool> live(kernel.code.size());
  std::vector<bool> needed(kernel.registers.size());
  std::vector<int> work;
  const auto keep = [&](int i) {
    if (!live[i]) work.push_back(i);
    live[i] = true;
  };
  const auto need = [&](const Value& v) {
    if (v.is_constant() || needed[v.reg]) return;
    needed[v.reg] = true;
    std::ranges::for_each(writers[v.reg], keep);
  };
  for (int i = 0; i < std::ssize(kernel.code); ++i) {
    if (has_effect(kernel.code[i].op) && kernel.code[i].op != Op::assign) keep(i);
  }
  while (!work.empty()) {
    const Inst& inst = kernel.code[work.back()];
    work.pop_back();
    std::ranges::for_each(inst.src, need);
    if (inst.op == Op::wgmma) std::ranges::for_each(inst.dst, need);
  }
  std::vector<Inst> code;
  for (size_t i = 0; i < live.size(); ++i) {
    Inst& inst = kernel.code[i];
    if (inst.op == Op::atomic_add && !needed[inst.dst[0].reg]) inst.dst.clear();
    if (live[i]) code.push_back(std::move(inst));
  }
  kernel.code = std::move(code);
}

// Effects come from statements, so their order is fixed. Between two of them, the set of instructions is fixed and
// their order is not: sort them by when the effects first need them, with global loads first since they take longest.
void order_by_need(Kernel& kernel) {
  const Writers writers = find_writers(kernel);
  std::vector<Inst>& code = kernel.code;
  const int count = static_cast<int>(code.size());
  const auto for_each_input = [&](int i, const auto& visit) {
    for (const Value& v : code[i].src) {
      if (!v.is_constant() && !has_effect(code[writers[v.reg][0]].op)) visit(writers[v.reg][0]);
    }
  };

  std::vector<int> rank(count, -1);
  int next_rank = 0;
  const auto assign_rank = [&](const auto& self, int i) -> void {
    if (rank[i] >= 0) return;
    for_each_input(i, [&](int input) { self(self, input); });
    rank[i] = next_rank++;
  };
  std::vector<int> stretch(count);
  for (int i = 0, effects = 0; i < count; ++i) {
    stretch[i] = effects;
    if (!has_effect(code[i].op)) continue;
    ++effects;
    assign_rank(assign_rank, i);
  }
  std::vector<bool> urgent(count);
  for (int i = count - 1; i >= 0; --i) {
    if (code[i].op == Op::load && code[i].src[0].type == Type::u64) urgent[i] = true;
    if (urgent[i]) for_each_input(i, [&](int input) { urgent[input] = urgent[input] || stretch[input] == stretch[i]; });
  }

  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {},
                    [&](int i) { return std::tuple(stretch[i], has_effect(code[i].op), !urgent[i], rank[i]); });
  std::vector<Inst> sorted;
  sorted.reserve(count);
  for (const int i : order) sorted.push_back(std::move(code[i]));
  code = std::move(sorted);
}

void renumber(Kernel& kernel) {
  std::vector<int> new_register(kernel.registers.size(), -1);
  std::vector<int> new_parameter(kernel.parameters.size(), -1);
  std::vector<Type> registers;
  std::vector<Parameter> parameters;
  const auto rename = [&](Value& v) {
    if (v.is_constant()) return;
    if (new_register[v.reg] < 0) {
      new_register[v.reg] = static_cast<int>(registers.size());
      registers.push_back(v.type);
    }
    v.reg = new_register[v.reg];
  };
  for (Inst& inst : kernel.code) {
    std::ranges::for_each(inst.src, rename);
    std::ranges::for_each(inst.dst, rename);
    if (inst.op != Op::parameter) continue;
    if (new_parameter[inst.imm] < 0) {
      new_parameter[inst.imm] = static_cast<int>(parameters.size());
      parameters.push_back(kernel.parameters[inst.imm]);
    }
    inst.imm = new_parameter[inst.imm];
  }
  kernel.registers = std::move(registers);
  kernel.parameters = std::move(parameters);
}

}  // namespace

void tidy(Kernel& kernel) {
  drop_dead_code(kernel);
  order_by_need(kernel);
  renumber(kernel);
}

}  // namespace bitmill::gpu::ir
