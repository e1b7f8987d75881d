// One statement for each instruction, so that the compiler has nothing to contract or reorder within one. Memory is
// always accessed as unsigned integers, and s32 and f16x2 live in uint: that avoids type punning and signed overflow.
#include "gpu/msl/printer.h"

#include <fmt/core.h>

#include <array>
#include <bit>
#include <cmath>
#include <map>
#include <string_view>

#include "base/error.h"
#include "gpu/msl/pointers.h"

namespace bitmill::gpu {
namespace {

using ir::Inst;
using ir::Op;
using ir::Type;
using ir::Value;

struct TypeNames {
  std::string_view stored, number;
};

const TypeNames& names(Type type) {
  static constexpr std::array<TypeNames, 7> kNames{{{"bool", "bool"},
                                                    {"uint", "uint"},
                                                    {"uint", "int"},
                                                    {"ulong", "ulong"},
                                                    {"float", "float"},
                                                    {"uint", "half2"},
                                                    {"simdgroup_float8x8", "simdgroup_float8x8"}}};
  return kNames[static_cast<int>(type)];
}

// Functions for the ops that Metal lacks. A file has those that it calls.
constexpr std::array<std::pair<std::string_view, std::string_view>, 2> kHelpers{{
    {"pick_byte(", R"(static inline uint pick_byte(uint low, uint high, uint selector) {
  uint byte = (((selector & 4u) != 0u ? high : low) >> (8u * (selector & 3u))) & 255u;
  return (selector & 8u) != 0u ? (byte >> 7u) * 255u : byte;
}
)"},
    {"bfloat_bits(", R"(static inline uint bfloat_bits(float value) {
  uint bits = as_type<uint>(value);
  return (bits & 0x7fffffffu) > 0x7f800000u ? 0x7fffu : (bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u;
}
)"},
}};

// In a pattern, $0... are the sources as they are stored and #0... as numbers of their type; $t is the result's type as
// a number and $x the component that imm names. With a leading ~, the expression is a number to be stored.

std::string_view conversion(Type from, Type to) {
  if (from != Type::f32) return "~$t(#0)";
  if (to == Type::u32) return "$0 >= 4294967296.0f ? 0xffffffffu : uint(rint(fmax($0, 0.0f)))";
  if (to == Type::u64) return "$0 >= 18446744073709551616.0f ? ~ulong(0) : ulong(rint(fmax($0, 0.0f)))";
  return "~$0 != $0 ? 0 : $0 >= 2147483648.0f ? 0x7fffffff : int(rint(fmax($0, -2147483648.0f)))";
}

/// Metal takes a count modulo the width.
std::string_view shift(const Inst& inst) {
  const Type type = inst.dst[0].type;
  const bool left = inst.op == Op::shl;
  if (type == Type::s32 && !left) return "~#0 >> min($1, 31u)";
  if (inst.src[1].is_constant() && inst.src[1].bits < (type == Type::u64 ? 64U : 32U))
    return left ? "$0 << $1" : "$0 >> $1";
  if (type == Type::u64) return left ? "$1 < 64u ? $0 << $1 : ulong(0)" : "$1 < 64u ? $0 >> $1 : ulong(0)";
  return left ? "$1 < 32u ? $0 << $1 : 0u" : "$1 < 32u ? $0 >> $1 : 0u";
}

/// With a constant selector, one shift and mask for all the bytes that move alike.
std::string permutation(const Value& selector) {
  if (!selector.is_constant() || (selector.bits & 0x8888) != 0) {
    return "pick_byte($0, $1, $2) | (pick_byte($0, $1, $2 >> 4u) << 8u) | (pick_byte($0, $1, $2 >> 8u) << 16u) | "
           "(pick_byte($0, $1, $2 >> 12u) << 24u)";
  }
  std::map<std::pair<int, int>, uint32_t> masks;  // by source and distance
  for (int to = 0; to < 4; ++to) {
    const auto from = static_cast<int>(selector.bits >> 4 * to & 7);
    masks[{from / 4, 8 * (to - from % 4)}] |= 0xFFU << 8 * to;
  }
  std::string text;
  for (const auto& [move, mask] : masks) {
    const auto [source, distance] = move;
    text += fmt::format("{}((${} {} {}u) & {:#x}u)", text.empty() ? "" : " | ", source, distance < 0 ? ">>" : "<<",
                        std::abs(distance), mask);
  }
  return text;
}

std::string_view pattern(const Inst& inst) {
  const Type type = inst.dst[0].type;
  const bool is_float = type == Type::f32 || type == Type::f16x2;
  switch (inst.op) {
    case Op::add: return is_float ? "~#0 + #1" : "$0 + $1";
    case Op::sub: return is_float ? "~#0 - #1" : "$0 - $1";
    case Op::mul: return is_float ? "~#0 * #1" : "$0 * $1";
    case Op::div: return "~#0 / #1";
    case Op::rem: return "~#0 % #1";
    case Op::min: return is_float ? "~fmin(#0, #1)" : "~min(#0, #1)";
    case Op::max: return is_float ? "~fmax(#0, #1)" : "~max(#0, #1)";
    case Op::fma: return is_float ? "~fma(#0, #1, #2)" : "$0 * $1 + $2";
    case Op::neg: return is_float ? "~-#0" : "0u - $0";
    case Op::abs: return is_float ? "~fabs(#0)" : "#0 < 0 ? 0u - $0 : $0";
    case Op::bit_and: return type == Type::pred ? "$0 && $1" : "$0 & $1";
    case Op::bit_or: return type == Type::pred ? "$0 || $1" : "$0 | $1";
    case Op::bit_xor: return type == Type::pred ? "$0 != $1" : "$0 ^ $1";
    case Op::bit_not: return type == Type::pred ? "!$0" : "(~$0)";
    case Op::shl:
    case Op::shr: return shift(inst);
    case Op::count_bits: return "popcount($0)";
    case Op::count_leading_zeros: return "clz($0)";
    case Op::equal: return "#0 == #1";
    case Op::not_equal: return "#0 != #1";
    case Op::less: return "#0 < #1";
    case Op::less_equal: return "#0 <= #1";
    case Op::select: return "$0 ? $1 : $2";
    case Op::convert: return conversion(inst.src[0].type, type);
    case Op::bitcast:
      return type == Type::f32 ? "as_type<float>($0)" : inst.src[0].type == Type::f32 ? "as_type<uint>($0)" : "$0";
    case Op::mul_wide: return "ulong($0) * ulong($1)";
    case Op::round: return "rint($0)";
    case Op::exp2: return "exp2($0)";
    case Op::log2: return "log2($0)";
    case Op::reciprocal: return "1.0f / $0";
    case Op::rsqrt: return "rsqrt($0)";
    case Op::sqrt: return "sqrt($0)";
    case Op::sin: return "sin($0)";
    case Op::cos: return "cos($0)";
    case Op::pack_f16: return "uint(as_type<ushort>(half($0))) | (uint(as_type<ushort>(half($1))) << 16u)";
    case Op::pack_bf16: return "bfloat_bits($0) | (bfloat_bits($1) << 16u)";
    case Op::unpack_f16: return "float(#0.$x)";
    case Op::thread_index: return "simdgroup * 32u + lane";
    case Op::block_index: return "group.$x";
    case Op::block_count: return "groups.$x";
    case Op::shared_base: return "0u";
    case Op::read:
    case Op::assign: return "$0";
    case Op::shuffle_xor:  // which the specification gives for integers alone
      return type == Type::f32 ? "as_type<float>(simd_shuffle_xor(as_type<uint>($0), ushort($1 & 31u)))"
                               : "simd_shuffle_xor($0, ushort($1 & 31u))";
    case Op::shuffle: return "simd_shuffle($0, ushort($1 & 31u))";
    case Op::ballot: return "uint(simd_vote::vote_t(simd_ballot($0)))";
    case Op::warp_add: return "simd_sum($0)";
    case Op::warp_min: return "~simd_min(#0)";
    case Op::warp_max: return "~simd_max(#0)";
    default: broken_invariant("this op has no fixed pattern");
  }
}

std::string constant(const Value& v) {
  const auto number = std::bit_cast<float>(static_cast<uint32_t>(v.bits));
  switch (v.type) {
    case Type::pred: return v.bits != 0 ? "true" : "false";
    case Type::u64: return fmt::format("ulong({}ul)", v.bits);
    case Type::matrix: return "make_filled_simdgroup_matrix<float, 8, 8>(0.0f)";
    case Type::f32:
      return std::isnormal(number) || number == 0 ? fmt::format("({:.8e}f)", number)
                                                  : fmt::format("as_type<float>({:#x}u)", v.bits);
    default: return v.bits < 4096 ? fmt::format("{}u", v.bits) : fmt::format("{:#x}u", v.bits);
  }
}

/// The first instruction that a write to global memory may have come before. Earlier barriers need not order any.
size_t first_after_global_write(const ir::Kernel& kernel) {
  size_t outermost_loop = 0;
  int depth = 0;
  for (size_t i = 0; i < kernel.code.size(); ++i) {
    const Inst& inst = kernel.code[i];
    if (inst.op == Op::begin_loop && depth++ == 0) outermost_loop = i;
    if (inst.op == Op::end_loop) --depth;
    if ((inst.op == Op::store || inst.op == Op::atomic_add) && inst.src[0].type == Type::u64)
      return depth > 0 ? outermost_loop : i;
  }
  return kernel.code.size();
}

class Printer {
 public:
  explicit Printer(const ir::Kernel& kernel)
      : kernel_(kernel),
        pointers_(find_pointers(kernel)),
        declared_(kernel.registers.size()),
        written_from_(first_after_global_write(kernel)) {}

  std::string print() {
    for (; index_ < kernel_.code.size(); ++index_) instruction(kernel_.code[index_]);
    std::string text = fmt::format(
        "// Generated by bitmill. {} threads, {} bytes of threadgroup memory.\n#include <metal_stdlib>\nusing "
        "namespace metal;\n\n",
        kernel_.threads, kernel_.shared_bytes);
    for (const auto& [call, definition] : kHelpers) {
      if (body_.find(call) != std::string::npos) text.append(definition).append("\n");
    }
    text += "struct Arguments {\n";
    for (size_t i = 0; i < kernel_.parameters.size(); ++i) {
      text += fmt::format("  {} arg_{};\n", pointers_.parameters[i] ? "device uchar*" : "ulong",
                          kernel_.parameters[i].name);
    }
    text += fmt::format("}};\n\nkernel void {}(\n    constant Arguments& args [[buffer(0)]],\n",
                        msl_function_name(kernel_));
    const bool has_shared = kernel_.shared_bytes > 0;
    if (has_shared) text += "    threadgroup uint4* memory [[threadgroup(0)]],\n";
    text +=
        "    uint3 group [[threadgroup_position_in_grid]],\n    uint3 groups [[threadgroups_per_grid]],\n"
        "    uint simdgroup [[simdgroup_index_in_threadgroup]],\n    uint lane [[thread_index_in_simdgroup]]) {\n";
    if (has_shared) text += "  threadgroup uchar* shared = reinterpret_cast<threadgroup uchar*>(memory);\n";
    return text + body_ + "}\n";
  }

 private:
  void line(std::string_view text) { body_.append(2 * depth_, ' ').append(text).append("\n"); }

  [[nodiscard]] static std::string stored(const Value& v) {
    return v.is_constant() ? constant(v) : fmt::format("r{}", v.reg);
  }
  [[nodiscard]] static std::string as(std::string_view type, std::string_view held_as, std::string text) {
    return type == held_as ? std::move(text) : fmt::format("as_type<{}>({})", type, text);
  }
  [[nodiscard]] static std::string number(const Value& v) {
    return as(names(v.type).number, names(v.type).stored, stored(v));
  }
  [[nodiscard]] static std::string word(const Value& v) { return as("uint", names(v.type).stored, stored(v)); }

  void define(const Value& v, std::string_view expression) {
    const std::string_view type = pointers_.has(v) ? "device uchar*" : names(v.type).stored;
    line(declared_[v.reg] ? fmt::format("r{} = {};", v.reg, expression)
                          : fmt::format("{} r{} = {};", type, v.reg, expression));
    declared_[v.reg] = true;
  }

  void compute(std::string_view form, const Inst& inst) {
    const TypeNames& result = names(inst.dst[0].type);
    const bool is_number = form.starts_with('~');
    const bool copies_pointer = pointers_.has(inst.dst[0]) && (inst.op == Op::assign || inst.op == Op::select);
    std::string text;
    for (size_t i = is_number ? 1 : 0; i < form.size(); ++i) {
      if (form[i] != '$' && form[i] != '#') {
        text += form[i];
      } else if (const char letter = form[++i]; letter == 't') {
        text += result.number;
      } else if (letter == 'x') {
        text += inst.imm == 0 ? "x" : "y";
      } else {
        const Value& v = inst.src[letter - '0'];
        text += copies_pointer && v == Value{Type::u64} ? "nullptr" : form[i - 1] == '#' ? number(v) : stored(v);
      }
    }
    define(inst.dst[0], is_number ? as(result.stored, result.number, text) : text);
  }

  /// A pointer to `type` at source 0 plus imm.
  [[nodiscard]] static std::string place(const Inst& inst, std::string_view type) {
    const std::string base = stored(inst.src[0]);
    if (inst.src[0].type == Type::u64)
      return fmt::format("reinterpret_cast<device {}*>({} + {})", type, base, inst.imm);
    return fmt::format("reinterpret_cast<threadgroup {}*>(shared + ({} + {}u))", type, base,
                       static_cast<uint32_t>(inst.imm));
  }

  [[nodiscard]] static std::string access_type(const Inst& inst, size_t count) {
    if (inst.element_bytes < 4) return inst.element_bytes == 1 ? "uchar" : "ushort";
    return count == 1 ? "uint" : fmt::format("uint{}", count);
  }

  void load(const Inst& inst) {
    const std::string type = access_type(inst, inst.dst.size());
    const std::string_view wanted = names(inst.dst[0].type).stored;
    if (inst.dst.size() == 1)
      return define(inst.dst[0], as(wanted, "uint", fmt::format("uint(*{})", place(inst, type))));
    line(fmt::format("{} v{} = *{};", type, index_, place(inst, type)));
    for (size_t i = 0; i < inst.dst.size(); ++i)
      define(inst.dst[i], as(wanted, "uint", fmt::format("v{}.{}", index_, "xyzw"[i])));
  }

  void store(const Inst& inst) {
    const std::string type = access_type(inst, inst.src.size() - 1);
    if (inst.src.size() == 2) return line(fmt::format("*{} = {}({});", place(inst, type), type, word(inst.src[1])));
    line(fmt::format("{} v{};", type, index_));
    for (size_t i = 1; i < inst.src.size(); ++i)
      line(fmt::format("v{}.{} = {};", index_, "xyzw"[i - 1], word(inst.src[i])));
    line(fmt::format("*{} = v{};", place(inst, type), index_));
  }

  void parameter(const Inst& inst) {
    const std::string member = "args.arg_" + kernel_.parameters[inst.imm].name;
    const Type type = inst.dst[0].type;
    define(inst.dst[0], type == Type::u64 ? member : as(names(type).stored, "uint", fmt::format("uint({})", member)));
  }

  /// Metal's matrix functions take references, so a constant needs a name.
  std::string matrix(const Inst& inst, size_t source) {
    if (!inst.src[source].is_constant()) return stored(inst.src[source]);
    line(fmt::format("simdgroup_float8x8 zero{}_{} = {};", index_, source, constant(inst.src[source])));
    return fmt::format("zero{}_{}", index_, source);
  }

  void matrix_op(const Inst& inst) {
    if (inst.op == Op::simd_store)
      return line(fmt::format("simdgroup_store({}, {}, {}ul);", matrix(inst, 1), place(inst, "float"), inst.imm2));
    const std::string result = stored(inst.dst[0]);
    line(fmt::format("simdgroup_float8x8 {};", result));
    if (inst.op == Op::simd_load) {
      return line(fmt::format("simdgroup_load({}, {}, {}ul, ulong2(0), {});", result, place(inst, "const float"),
                              inst.imm2, inst.mode == 1));
    }
    const std::array operands{matrix(inst, 0), matrix(inst, 1), matrix(inst, 2)};
    line(fmt::format("simdgroup_multiply_accumulate({}, {}, {}, {});", result, operands[0], operands[1], operands[2]));
  }

  void barrier(std::string_view scope) {
    line(fmt::format("{}_barrier(mem_flags::mem_threadgroup{});", scope,
                     index_ >= written_from_ ? " | mem_flags::mem_device" : ""));
  }

  void open(std::string_view text) {
    line(text);
    ++depth_;
  }
  void close() {
    --depth_;
    line("}");
  }

  void instruction(const Inst& inst) {
    switch (inst.op) {
      case Op::parameter: return parameter(inst);
      case Op::permute: return compute(permutation(inst.src[2]), inst);
      case Op::load: return load(inst);
      case Op::store: return store(inst);
      case Op::atomic_add: {
        const std::string call = fmt::format("atomic_fetch_add_explicit({}, {}, memory_order_relaxed)",
                                             place(inst, "atomic_uint"), stored(inst.src[1]));
        return inst.dst.empty() ? line(call + ";") : define(inst.dst[0], call);
      }
      case Op::simd_load:
      case Op::simd_store:
      case Op::simd_multiply: return matrix_op(inst);
      case Op::begin_if: return open(fmt::format("if ({}) {{", stored(inst.src[0])));
      case Op::begin_else: --depth_; return open("} else {");
      case Op::begin_loop: return open("while (true) {");
      case Op::end_loop: line(fmt::format("if (!{}) break;", stored(inst.src[0]))); return close();
      case Op::end_if: return close();
      case Op::sync_warp: return barrier("simdgroup");
      case Op::barrier: return barrier("threadgroup");
      case Op::release_next_kernel:  // dispatches run one after another
      case Op::await_previous_kernel: return;
      default: return compute(pattern(inst), inst);
    }
  }

  const ir::Kernel& kernel_;
  Pointers pointers_;
  std::vector<bool> declared_;
  size_t written_from_;
  size_t index_ = 0;
  size_t depth_ = 1;
  std::string body_;
};

}  // namespace

std::string print_msl(const ir::Kernel& kernel) {
  invariant(kernel.arch == Arch::apple, "only a kernel for an Apple GPU can be printed as MSL");
  return Printer(kernel).print();
}

}  // namespace bitmill::gpu
