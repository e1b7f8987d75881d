#include "gpu/msl/pointers.h"

#include <algorithm>
#include <span>

#include "base/error.h"
#include "gpu/ir/describe.h"

namespace bitmill::gpu {
namespace {

using ir::Op;

bool accesses_global(const ir::Inst& inst) {
  return (inst.op == Op::load || inst.op == Op::store || inst.op == Op::atomic_add) &&
         inst.src[0].type == ir::Type::u64;
}

bool makes_pointer(const ir::Inst& inst, const Pointers& pointers) {
  return !inst.dst.empty() && pointers.has(inst.dst[0]);
}

/// The sources that must be pointers, given what is known of the result.
std::span<const ir::Value> pointer_sources(const ir::Inst& inst, const Pointers& pointers) {
  const std::span<const ir::Value> all = inst.src;
  if (accesses_global(inst)) return all.first(1);
  if (!makes_pointer(inst, pointers)) return {};
  switch (inst.op) {
    case Op::add:
    case Op::sub:
    case Op::read:
    case Op::assign: return all.first(1);
    case Op::select: return all.last(2);
    default: return {};
  }
}

}  // namespace

Pointers find_pointers(const ir::Kernel& kernel) {
  Pointers pointers{std::vector<bool>(kernel.registers.size()), std::vector<bool>(kernel.parameters.size())};
  for (bool grew = true; grew;) {  // more than twice only for a variable in a loop
    grew = false;
    for (size_t i = kernel.code.size(); i-- > 0;) {
      for (const ir::Value& v : pointer_sources(kernel.code[i], pointers)) {
        if (v.is_constant() || pointers.has(v)) continue;
        pointers.registers[v.reg] = true;
        grew = true;
      }
    }
  }
  for (int i = 0; i < std::ssize(kernel.code); ++i) {
    const ir::Inst& inst = kernel.code[i];
    if (inst.op == Op::parameter) {
      if (makes_pointer(inst, pointers)) pointers.parameters[inst.imm] = true;
      continue;
    }
    const auto is_pointer = [&](const ir::Value& v) { return pointers.has(v); };
    const std::span<const ir::Value> sources = pointer_sources(inst, pointers);
    if (std::ranges::count_if(inst.src, is_pointer) != std::ranges::count_if(sources, is_pointer) ||
        (sources.empty() && makes_pointer(inst, pointers))) {
      fail(ErrorKind::unsupported, "{}, {}: Metal cannot mix an address with numbers in this way", kernel.name,
           ir::describe(kernel, i));
    }
  }
  return pointers;
}

}  // namespace bitmill::gpu
