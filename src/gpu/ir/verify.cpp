#include "gpu/ir/verify.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "base/error.h"
#include "gpu/ir/describe.h"

namespace bitmill::gpu::ir {
namespace {

// A letter for each Type, in order.
constexpr std::string_view kLetters = "pusdfhm";
constexpr std::array kTypeNames{"pred", "u32", "s32", "u64", "f32", "f16x2", "matrix"};

/// A letter for each result and source. T is one type throughout, from `choices`. Any 32-bit type matches w, any
/// number n, and an address in either memory a.
struct Signature {
  std::string dst;
  std::string src;
  std::string_view choices;
};

bool matches(char letter, char type) {
  const std::string_view group = letter == 'w' ? "usfh" : letter == 'n' ? "usdf" : letter == 'a' ? "ud" : "";
  return letter == type || group.find(type) != std::string_view::npos;
}

Signature signature(const Inst& inst) {
  switch (inst.op) {
    case Op::add:
    case Op::sub:
    case Op::mul:
    case Op::min:
    case Op::max: return {"T", "TT", "usdfh"};
    case Op::div: return {"T", "TT", "usdf"};
    case Op::rem: return {"T", "TT", "usd"};
    case Op::fma: return {"T", "TTT", "usdfh"};
    case Op::neg: return {"T", "T", "usfh"};
    case Op::abs: return {"T", "T", "sfh"};
    case Op::bit_and:
    case Op::bit_or:
    case Op::bit_xor: return {"T", "TT", "pusd"};
    case Op::bit_not: return {"T", "T", "pusd"};
    case Op::shl:
    case Op::shr: return {"T", "Tu", "usd"};
    case Op::permute: return {"u", "uuu"};
    case Op::count_bits:
    case Op::count_leading_zeros: return {"u", "u"};
    case Op::equal:
    case Op::not_equal:
    case Op::less:
    case Op::less_equal: return {"p", "TT", "usdf"};
    case Op::select: return {"T", "pTT", "usdfh"};
    case Op::convert: return {"n", "n"};
    case Op::bitcast: return {"w", "w"};
    case Op::mul_wide: return {"d", "uu"};
    case Op::round:
    case Op::exp2:
    case Op::log2:
    case Op::reciprocal:
    case Op::rsqrt:
    case Op::sqrt:
    case Op::sin:
    case Op::cos: return {"f", "f"};
    case Op::pack_f16: return {"h", "ff"};
    case Op::pack_bf16:
    case Op::pack_e4m3: return {"u", "ff"};
    case Op::unpack_f16: return {"f", "h"};
    case Op::thread_index:
    case Op::block_index:
    case Op::block_count:
    case Op::shared_base: return {"u", ""};
    case Op::parameter: return {"T", "", "usdf"};
    case Op::read:
    case Op::assign: return {"T", "T", kLetters};
    case Op::load: return {std::string(inst.dst.size(), 'T'), "a", "usfh"};
    case Op::load_matrix: return {std::string(inst.dst.size(), 'u'), "u"};
    case Op::shuffle_xor:
    case Op::shuffle: return {"T", "Tu", "usfh"};
    case Op::ballot: return {"u", "p"};
    case Op::warp_add:
    case Op::warp_min:
    case Op::warp_max: return {"T", "T", "us"};
    case Op::mma: return {"TTTT", "uuuuuuTTTT", static_cast<MmaKind>(inst.mode) == MmaKind::u8_s8 ? "s" : "f"};
    case Op::store: return {"", "a" + std::string(std::max<size_t>(inst.src.size(), 2) - 1, 'T'), "usfh"};
    case Op::atomic_add: return {inst.dst.empty() ? "" : "T", "aT", "usf"};
    case Op::simd_load: return {"m", "u"};
    case Op::simd_multiply: return {"m", "mmm"};
    case Op::simd_store: return {"", "um"};
    case Op::begin_if:
    case Op::end_loop: return {"", "p"};
    case Op::barrier:
    case Op::mbarrier_init:
    case Op::mbarrier_await:
    case Op::mbarrier_expect: return {"", "uu"};
    case Op::mbarrier_arrive:
    case Op::mbarrier_arrive_after_copies: return {"", "u"};
    case Op::copy_async: return {"", "udp"};
    case Op::bulk_copy: return {"", "uudu"};
    case Op::bulk_prefetch: return {"", "du"};
    case Op::wgmma: return {std::string(inst.dst.size(), 'f'), "uuuudp"};
    default: return {};
  }
}

bool fits(const Inst& inst, const Signature& wanted) {
  char chosen = 0;
  const auto fit = [&](const Value& v, char letter) {
    const char type = kLetters[static_cast<int>(v.type)];
    if (letter != 'T') return matches(letter, type);
    if (chosen == 0) chosen = type;
    return type == chosen && wanted.choices.find(type) != std::string_view::npos;
  };
  return std::ranges::equal(inst.dst, wanted.dst, fit) && std::ranges::equal(inst.src, wanted.src, fit);
}

std::string list_types(const std::vector<Value>& values) {
  std::string text;
  for (const Value& v : values) text.append(text.empty() ? "" : ", ").append(kTypeNames[static_cast<int>(v.type)]);
  return text;
}

bool is_vector_width(size_t count) { return count == 1 || count == 2 || count == 4; }

/// Whether the fields beside the operands are in range.
bool has_valid_fields(const Inst& inst, const Kernel& kernel) {
  const auto valid_access = [&](size_t count) {
    return inst.element_bytes == 4 ? is_vector_width(count)
                                   : count == 1 && (inst.element_bytes == 1 || inst.element_bytes == 2);
  };
  if (inst.imm != static_cast<int32_t>(inst.imm) || inst.imm2 != static_cast<int32_t>(inst.imm2)) return false;
  switch (inst.op) {
    case Op::unpack_f16:
    case Op::block_index:
    case Op::block_count: return inst.imm == 0 || inst.imm == 1;
    case Op::parameter:
      return inst.imm >= 0 && inst.imm < std::ssize(kernel.parameters) &&
             kernel.parameters[inst.imm].type == inst.dst[0].type;
    case Op::load: return valid_access(inst.dst.size()) && inst.mode <= static_cast<int>(Cache::coherent);
    case Op::store: return valid_access(inst.src.size() - 1);
    case Op::atomic_add: return inst.element_bytes == 4;
    case Op::load_matrix: return is_vector_width(inst.dst.size()) && inst.mode <= 1;
    case Op::mma: return inst.mode <= static_cast<int>(MmaKind::u8_s8);
    case Op::wgmma:
      return !inst.dst.empty() && inst.dst.size() % 4 == 0 && inst.dst.size() <= 128 &&
             kernel.threads >= 4 * kWarpSize &&
             (inst.mode <= static_cast<int>(MmaKind::bf16) ||
              (inst.mode == static_cast<int>(MmaKind::e4m3) && inst.imm == 0));
    case Op::simd_load:
    case Op::simd_store: return inst.imm2 >= 8 && inst.mode <= (inst.op == Op::simd_load ? 1 : 0);
    case Op::await_copies:
    case Op::wgmma_await: return inst.imm >= 0;
    case Op::set_register_count:
      return inst.imm >= 24 && inst.imm <= 256 && inst.imm % 8 == 0 && kernel.threads % (4 * kWarpSize) == 0;
    default: return true;
  }
}

bool needs_hopper(Op op) { return op == Op::pack_e4m3 || (op >= Op::mbarrier_expect && op <= Op::set_register_count); }

bool needs_apple(Op op) { return op == Op::simd_load || op == Op::simd_multiply || op == Op::simd_store; }

/// Metal has one barrier, for the whole block, and only relaxed atomics. It orders nothing between blocks.
bool apple_lacks(const Inst& inst, const Kernel& kernel) {
  const auto is = [](const Value& v, int number) { return v == Value{Type::u32, -1, static_cast<uint64_t>(number)}; };
  switch (inst.op) {
    case Op::barrier: return !is(inst.src[0], 0) || !is(inst.src[1], kernel.threads);
    case Op::atomic_add: return inst.src[1].type == Type::f32 || static_cast<Cache>(inst.mode) == Cache::coherent;
    case Op::load_matrix:
    case Op::mma:
    case Op::fence: return true;
    default: return inst.op >= Op::copy_async && inst.op <= Op::set_register_count;
  }
}

class Verifier {
 public:
  explicit Verifier(const Kernel& kernel) : kernel_(kernel), registers_(kernel.registers.size()) {}

  void run() {
    for (; index_ < std::ssize(kernel_.code); ++index_) {
      const Inst& inst = kernel_.code[index_];
      if (!fits(inst, signature(inst))) {
        reject(fmt::format("this op does not make ({}) from ({})", list_types(inst.dst), list_types(inst.src)));
      }
      if (!has_valid_fields(inst, kernel_)) reject("a size, offset or mode is out of range");
      if (needs_hopper(inst.op) && kernel_.arch != Arch::sm_90a) reject("this op needs Hopper");
      if (needs_apple(inst.op) && kernel_.arch != Arch::apple) reject("this op needs an Apple GPU");
      if (kernel_.arch == Arch::apple && apple_lacks(inst, kernel_)) reject("an Apple GPU does not have this op");
      for (const Value& v : inst.src) {
        if (!v.is_constant() || inst.op == Op::read) use(v, inst.op == Op::read);
      }
      for (const Value& v : inst.dst) write(v, inst.op);
      follow_control_flow(inst.op);
    }
    if (scopes_.size() != 1) reject("an if or a loop is not closed");
  }

 private:
  struct Register {
    enum { undefined, visible, out_of_scope } state = undefined;
    bool is_variable = false;
    int defined_at = 0;
  };
  struct Scope {
    Op opened_by{};
    std::vector<int> defined;
  };

  [[noreturn]] void reject(const std::string& what) const {
    fail(ErrorKind::invalid_argument, "{}, {}: {}", kernel_.name, describe(kernel_, index_), what);
  }

  Register& find(const Value& v) {
    if (v.reg < 0 || v.reg >= std::ssize(registers_) || kernel_.registers[v.reg] != v.type) {
      reject("an operand is not a register of its type in this kernel");
    }
    return registers_[v.reg];
  }

  void use(const Value& v, bool as_variable) {
    const Register& used = find(v);
    if (used.state == Register::undefined) reject("a value is used before it is defined");
    if (used.state == Register::out_of_scope) {
      reject(fmt::format("a value is used outside the if or loop that made it, by {}",
                         describe(kernel_, used.defined_at)));
    }
    if (used.is_variable != as_variable)
      reject(as_variable ? "this needs a variable" : "a variable must be read first");
  }

  void write(const Value& v, Op op) {
    Register& written = find(v);
    if (op == Op::wgmma || (op == Op::assign && written.is_variable)) return use(v, true);
    if (written.state != Register::undefined) reject("a value is written twice");
    written = {Register::visible, op == Op::assign, index_};
    scopes_.back().defined.push_back(v.reg);
  }

  void follow_control_flow(Op op) {
    if (op == Op::begin_else || op == Op::end_if || op == Op::end_loop) {
      const Op open = scopes_.back().opened_by;
      const bool balanced = op == Op::end_loop ? open == Op::begin_loop
                                               : open == Op::begin_if || (op == Op::end_if && open == Op::begin_else);
      if (!balanced) reject("this closes nothing that is open");
      for (const int reg : scopes_.back().defined) registers_[reg].state = Register::out_of_scope;
      scopes_.pop_back();
    }
    if (op == Op::begin_if || op == Op::begin_else || op == Op::begin_loop) scopes_.push_back({op, {}});
  }

  const Kernel& kernel_;
  int index_ = 0;
  std::vector<Register> registers_;
  std::vector<Scope> scopes_{1};
};

}  // namespace

void verify(const Kernel& kernel) {
  if (kernel.threads <= 0 || kernel.threads > 1024 || kernel.threads % kWarpSize != 0) {
    fail(ErrorKind::invalid_argument, "{}: a block is 1 to 32 whole warps, not {} threads", kernel.name,
         kernel.threads);
  }
  Verifier(kernel).run();
}

}  // namespace bitmill::gpu::ir
