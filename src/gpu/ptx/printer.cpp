#include "gpu/ptx/printer.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <span>
#include <string_view>

#include "base/error.h"

namespace bitmill::gpu {
namespace {

using ir::Cache;
using ir::Inst;
using ir::MmaKind;
using ir::Op;
using ir::Type;
using ir::Value;

struct TypeNames {
  std::string_view number, bits, prefix;
};

const TypeNames& names(Type type) {
  static constexpr std::array<TypeNames, 6> kNames{{{"pred", "pred", "%p"},
                                                    {"u32", "b32", "%r"},
                                                    {"s32", "b32", "%r"},
                                                    {"u64", "b64", "%d"},
                                                    {"f32", "b32", "%f"},
                                                    {"f16x2", "b32", "%r"}}};
  return kNames[static_cast<int>(type)];
}

// What each op prints. $d is the result and $0... the sources; $D all results and $S all sources but the first, in
// braces; $t and $b the result's type as a number and as bits; $T the first source's type; $a the address
// [source 0 + imm] and $m its memory space; $i is imm and $x the axis that it names.
std::string_view pattern(const Inst& inst) {
  const Type type = inst.dst.empty() ? Type::u32 : inst.dst[0].type;
  const bool is_float = type == Type::f32 || type == Type::f16x2;
  switch (inst.op) {
    case Op::add: return "add.$t $d, $0, $1";
    case Op::sub: return "sub.$t $d, $0, $1";
    case Op::mul: return is_float ? "mul.$t $d, $0, $1" : "mul.lo.$t $d, $0, $1";
    case Op::div: return is_float ? "div.full.f32 $d, $0, $1" : "div.$t $d, $0, $1";
    case Op::rem: return "rem.$t $d, $0, $1";
    case Op::min: return "min.$t $d, $0, $1";
    case Op::max: return "max.$t $d, $0, $1";
    case Op::fma: return is_float ? "fma.rn.$t $d, $0, $1, $2" : "mad.lo.$t $d, $0, $1, $2";
    case Op::neg: return type == Type::u32 ? "neg.s32 $d, $0" : "neg.$t $d, $0";
    case Op::abs: return "abs.$t $d, $0";
    case Op::bit_and: return "and.$b $d, $0, $1";
    case Op::bit_or: return "or.$b $d, $0, $1";
    case Op::bit_xor: return "xor.$b $d, $0, $1";
    case Op::bit_not: return "not.$b $d, $0";
    case Op::shl: return "shl.$b $d, $0, $1";
    case Op::shr: return "shr.$t $d, $0, $1";
    case Op::permute: return "prmt.b32 $d, $0, $1, $2";
    case Op::count_bits: return "popc.b32 $d, $0";
    case Op::count_leading_zeros: return "clz.b32 $d, $0";
    case Op::equal: return "setp.eq.$T $d, $0, $1";
    case Op::not_equal: return inst.src[0].type == Type::f32 ? "setp.neu.f32 $d, $0, $1" : "setp.ne.$T $d, $0, $1";
    case Op::less: return "setp.lt.$T $d, $0, $1";
    case Op::less_equal: return "setp.le.$T $d, $0, $1";
    case Op::select: return "selp.$b $d, $1, $2, $0";
    case Op::convert:
      if (type == Type::f32) return "cvt.rn.f32.$T $d, $0";
      return inst.src[0].type == Type::f32 ? "cvt.rni.$t.f32 $d, $0" : "cvt.$t.$T $d, $0";
    case Op::bitcast:
    case Op::read:
    case Op::assign: return "mov.$b $d, $0";
    case Op::mul_wide: return "mul.wide.u32 $d, $0, $1";
    case Op::round: return "cvt.rni.f32.f32 $d, $0";
    case Op::exp2: return "ex2.approx.ftz.f32 $d, $0";
    case Op::log2: return "lg2.approx.ftz.f32 $d, $0";
    case Op::reciprocal: return "rcp.approx.ftz.f32 $d, $0";
    case Op::rsqrt: return "rsqrt.approx.ftz.f32 $d, $0";
    case Op::sqrt: return "sqrt.approx.ftz.f32 $d, $0";
    case Op::sin: return "sin.approx.ftz.f32 $d, $0";
    case Op::cos: return "cos.approx.ftz.f32 $d, $0";
    case Op::pack_f16: return "cvt.rn.f16x2.f32 $d, $1, $0";
    case Op::pack_bf16: return "cvt.rn.bf16x2.f32 $d, $1, $0";
    case Op::pack_e4m3: return "{ .reg .b16 h; cvt.rn.satfinite.e4m3x2.f32 h, $1, $0; cvt.u32.u16 $d, h; }";
    case Op::unpack_f16: return "{ .reg .b16 h<2>; mov.b32 {h0, h1}, $0; cvt.f32.f16 $d, h$i; }";
    case Op::thread_index: return "mov.u32 $d, %tid.x";
    case Op::block_index: return "mov.u32 $d, %ctaid.$x";
    case Op::block_count: return "mov.u32 $d, %nctaid.$x";
    case Op::shared_base: return "mov.u32 $d, shared_memory";
    case Op::shuffle_xor: return "shfl.sync.bfly.b32 $d, $0, $1, 31, -1";
    case Op::shuffle: return "shfl.sync.idx.b32 $d, $0, $1, 31, -1";
    case Op::ballot: return "vote.sync.ballot.b32 $d, $0, -1";
    case Op::warp_add: return "redux.sync.add.$t $d, $0, -1";
    case Op::warp_min: return "redux.sync.min.$t $d, $0, -1";
    case Op::warp_max: return "redux.sync.max.$t $d, $0, -1";
    case Op::sync_warp: return "bar.warp.sync -1";
    case Op::barrier: return "bar.sync $0, $1";
    case Op::commit_copies: return "cp.async.commit_group";
    case Op::await_copies: return "cp.async.wait_group $i";
    case Op::mbarrier_init: return "mbarrier.init.shared.b64 $a, $1";
    case Op::mbarrier_arrive: return "mbarrier.arrive.shared.b64 _, $a";
    case Op::mbarrier_arrive_after_copies: return "cp.async.mbarrier.arrive.noinc.shared.b64 $a";
    case Op::mbarrier_expect: return "mbarrier.arrive.expect_tx.shared.b64 _, $a, $1";
    case Op::bulk_copy:
      return static_cast<Cache>(inst.mode) == Cache::once
                 ? "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [$1], [$2], $3, "
                   "$a, %evict_first"
                 : "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$1], [$2], $3, $a";
    case Op::bulk_prefetch: return "cp.async.bulk.prefetch.L2.global [$0], $1";
    case Op::fence_async_proxy: return "fence.proxy.async.shared::cta";
    case Op::wgmma_fence: return "wgmma.fence.sync.aligned";
    case Op::wgmma_commit: return "wgmma.commit_group.sync.aligned";
    case Op::wgmma_await: return "wgmma.wait_group.sync.aligned $i";
    case Op::set_register_count:
      return inst.mode == 1 ? "setmaxnreg.inc.sync.aligned.u32 $i" : "setmaxnreg.dec.sync.aligned.u32 $i";
    case Op::release_next_kernel: return "griddepcontrol.launch_dependents";
    case Op::await_previous_kernel: return "griddepcontrol.wait";
    default: broken_invariant("this op has no fixed pattern");
  }
}

class Printer {
 public:
  explicit Printer(const ir::Kernel& kernel) : kernel_(kernel), hopper_(kernel.arch == Arch::sm_90a) {}

  std::string print() {
    for (const Inst& inst : kernel_.code) instruction(inst);
    std::string parameters;
    for (const ir::Parameter& p : kernel_.parameters) {
      parameters += fmt::format("{}\n  .param .{} arg_{}", parameters.empty() ? "" : ",", names(p.type).number, p.name);
    }
    return fmt::format(
        "// Generated by bitmill. {} bytes of dynamic shared memory.\n"
        ".version {}\n.target {}\n.address_size 64\n\n"
        ".extern .shared .align 1024 .b8 shared_memory[];\n\n"
        ".visible .entry {}({})\n.reqntid {}\n.minnctapersm {}\n{{\n"
        "  .reg .pred %p<{count}>, %done;\n  .reg .b32 %r<{count}>, %c<{constants}>;\n"
        "  .reg .f32 %f<{count}>;\n  .reg .b64 %d<{count}>, %evict_first;\n"
        "  createpolicy.fractional.L2::evict_first.b64 %evict_first, 1.0;\n{body}  ret;\n}}\n",
        kernel_.shared_bytes, hopper_ ? "8.0" : "7.4", name_of(kernel_.arch), kernel_.name, parameters, kernel_.threads,
        kernel_.blocks_per_sm, fmt::arg("count", kernel_.registers.size() + 1), fmt::arg("constants", constants_ + 1),
        fmt::arg("body", body_));
  }

 private:
  void line(std::string_view text) {
    body_.append(2 + 2 * labels_.size(), ' ').append(text);
    body_ += text.ends_with(':') || text.starts_with('{') ? "\n" : ";\n";
  }

  /// For the operands that cannot be immediates.
  std::string in_register(const Value& v) {
    if (!v.is_constant()) return fmt::format("{}{}", names(v.type).prefix, v.reg);
    line(fmt::format("mov.b32 %c{}, {:#x}", constants_, v.bits));
    return fmt::format("%c{}", constants_++);
  }

  std::string operand(const Value& v) {
    if (!v.is_constant() || v.type == Type::f16x2) return in_register(v);
    if (v.type == Type::f32) return fmt::format("0f{:08X}", v.bits);
    if (v.type == Type::s32) return std::to_string(static_cast<int32_t>(v.bits));
    return v.bits < 4096 ? std::to_string(v.bits) : fmt::format("{:#x}", v.bits);
  }

  std::string braces(std::span<const Value> values) {
    std::string text;
    for (const Value& v : values) text += (text.empty() ? "{" : ", ") + in_register(v);
    return text + "}";
  }

  std::string placeholder(char letter, const Inst& inst) {
    switch (letter) {
      case 'd': return operand(inst.dst[0]);
      case 'D': return braces(inst.dst);
      case 'S': return braces(std::span(inst.src).subspan(1));
      case 't': return std::string(names(inst.dst[0].type).number);
      case 'b': return std::string(names(inst.dst[0].type).bits);
      case 'T': return std::string(names(inst.src[0].type).number);
      case 'a': return fmt::format("[{}+{}]", operand(inst.src[0]), inst.imm);
      case 'm': return inst.src[0].type == Type::u64 ? "global" : "shared";
      case 'i': return std::to_string(inst.imm);
      case 'x': return inst.imm == 0 ? "x" : "y";
      default: return operand(inst.src[letter - '0']);
    }
  }

  void expand(std::string_view form, const Inst& inst) {
    std::string text;
    for (size_t i = 0; i < form.size(); ++i) {
      if (form[i] == '$') {
        text += placeholder(form[++i], inst);
      } else {
        text += form[i];
      }
    }
    line(text);
  }

  static std::string access_shape(const Inst& inst, size_t count) {
    if (inst.element_bytes < 4) return fmt::format("u{}", 8 * inst.element_bytes);
    return count == 1 ? "b32" : fmt::format("v{}.b32", count);
  }

  void load(const Inst& inst) {
    static constexpr std::array kCacheHints{"", ".nc", ".nc.L1::no_allocate.L2::cache_hint", ".cg"};
    // ptxas moves read-only loads down past the wait for the previous kernel, and leaves plain ones where they are.
    const bool early = hopper_ && labels_.size() < awaited_depth_ && static_cast<Cache>(inst.mode) != Cache::coherent;
    const bool plain = inst.src[0].type != Type::u64 || early;
    const auto cache = plain ? Cache::normal : static_cast<Cache>(inst.mode);
    expand(fmt::format("ld.$m{}.{} {}, $a{}", kCacheHints[static_cast<int>(cache)], access_shape(inst, inst.dst.size()),
                       inst.dst.size() == 1 ? "$d" : "$D", cache == Cache::once ? ", %evict_first" : ""),
           inst);
  }

  void mma(const Inst& inst) {
    static constexpr std::array kShapes{"m16n8k16.row.col.f32.f16.f16.f32", "m16n8k16.row.col.f32.bf16.bf16.f32",
                                        "m16n8k32.row.col.s32.u8.s8.s32"};
    const std::span<const Value> src = inst.src;
    const std::array parts{braces(src.first(4)), braces(src.subspan(4, 2)), braces(src.last(4))};
    line(fmt::format("mma.sync.aligned.{} {}, {}, {}, {}", kShapes[inst.mode], braces(inst.dst), parts[0], parts[1],
                     parts[2]));
  }

  void wgmma(const Inst& inst) {
    const auto kind = static_cast<MmaKind>(inst.mode);
    const bool bytes = kind == MmaKind::e4m3;
    const char* type = bytes ? "e4m3" : kind == MmaKind::bf16 ? "bf16" : "f16";
    expand(fmt::format("wgmma.mma_async.sync.aligned.m64n{}k{}.f32.{}.{} $D, {}, $4, $5, 1, 1{}", 2 * inst.dst.size(),
                       bytes ? 32 : 16, type, type, braces(std::span(inst.src).first(4)), bytes ? "" : ", $i"),
           inst);
  }

  void copy_async(const Inst& inst) {
    const Value& valid = inst.src[2];
    std::string bytes_read = valid.bits != 0 ? "16" : "0";
    if (!valid.is_constant()) {
      bytes_read = fmt::format("%c{}", constants_++);
      expand(fmt::format("selp.b32 {}, 16, 0, $2", bytes_read), inst);
    }
    expand(fmt::format("cp.async.cg.shared.global $a, [$1+{}], 16, {}", inst.imm2, bytes_read), inst);
  }

  void branch_if(const Value& condition, bool wanted, int label) {
    if (!condition.is_constant())
      return line(fmt::format("@{}{} bra L{}", wanted ? "" : "!", operand(condition), label));
    if ((condition.bits != 0) == wanted) line(fmt::format("bra L{}", label));
  }

  int close_scope() {
    const int label = labels_.back();
    labels_.pop_back();
    if (awaited_depth_ > labels_.size()) awaited_depth_ = SIZE_MAX;
    return label;
  }

  void instruction(const Inst& inst) {
    switch (inst.op) {
      case Op::parameter: return expand("ld.param.$t $d, [arg_" + kernel_.parameters[inst.imm].name + "]", inst);
      case Op::load:
        if (inst.imm2 == 0) return load(inst);
        return expand(fmt::format("ld.{}.sys.global.b32 $d, $a", inst.imm2 == 1 ? "relaxed" : "acquire"), inst);
      case Op::fence: return line(inst.imm == 1 ? "fence.acq_rel.sys" : "fence.acq_rel.gpu");
      case Op::store:
        return expand(
            fmt::format("st.$m.{} $a, {}", access_shape(inst, inst.src.size() - 1), inst.src.size() == 2 ? "$1" : "$S"),
            inst);
      case Op::atomic_add:
        if (static_cast<Cache>(inst.mode) == Cache::coherent) {
          return expand(fmt::format("atom.acq_rel.gpu.$m.add.{} {}, $a, $1", names(inst.src[1].type).number,
                                    inst.dst.empty() ? "_" : "$d"),
                        inst);
        }
        return expand(inst.dst.empty() ? fmt::format("red.$m.add.{} $a, $1", names(inst.src[1].type).number)
                                       : "atom.$m.add.$t $d, $a, $1",
                      inst);
      case Op::load_matrix:
        return expand(fmt::format("ldmatrix.sync.aligned.m8n8.x{}{}.shared.b16 $D, $a", inst.dst.size(),
                                  inst.mode == 1 ? ".trans" : ""),
                      inst);
      case Op::mma: return mma(inst);
      case Op::wgmma: return wgmma(inst);
      case Op::copy_async: return copy_async(inst);
      case Op::mbarrier_await:
        line(fmt::format("L{}:", next_label_));
        expand(fmt::format("mbarrier.{}_wait.parity.shared.b64 %done, $a, $1", hopper_ ? "try" : "test"), inst);
        return line(fmt::format("@!%done bra L{}", next_label_++));
      case Op::begin_if: branch_if(inst.src[0], false, next_label_); return labels_.push_back(next_label_++);
      case Op::begin_else:
        line(fmt::format("bra L{}", next_label_));
        line(fmt::format("L{}:", close_scope()));
        return labels_.push_back(next_label_++);
      case Op::end_if: return line(fmt::format("L{}:", close_scope()));
      case Op::begin_loop:
        line(fmt::format("L{}:", next_label_));
        line(".pragma \"nounroll\"");  // the generator has unrolled what it wants unrolled
        return labels_.push_back(next_label_++);
      case Op::end_loop: return branch_if(inst.src[0], true, close_scope());
      case Op::release_next_kernel:
      case Op::await_previous_kernel:
        if (!hopper_) return;
        if (inst.op == Op::await_previous_kernel) awaited_depth_ = std::min(awaited_depth_, labels_.size());
        [[fallthrough]];
      default: return expand(pattern(inst), inst);
    }
  }

  const ir::Kernel& kernel_;
  bool hopper_;
  size_t awaited_depth_ = SIZE_MAX;  // of the outermost open scope that has waited for the previous kernel
  std::string body_;
  std::vector<int> labels_;  // of the open ifs and loops
  int next_label_ = 0;
  int constants_ = 0;
};

}  // namespace

std::string print_ptx(const ir::Kernel& kernel) { return Printer(kernel).print(); }

}  // namespace bitmill::gpu
