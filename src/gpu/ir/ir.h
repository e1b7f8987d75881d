// The IR: a flat list of typed instructions over virtual registers, with structured control flow. It describes one
// thread. Where an op has a PTX namesake, it means what the PTX does.
#pragma once

#include <compare>
#include <cstdint>
#include <source_location>
#include <string>
#include <vector>

#include "gpu/ir/target.h"

namespace bitmill::gpu::ir {

/// Global addresses are u64 and shared ones u32. Pairs of bf16, and four bytes, travel as u32. A matrix is 8x8
/// f32 that a warp holds in an unknown order; its only constant is zero.
enum class Type : uint8_t { pred, u32, s32, u64, f32, f16x2, matrix };

/// A register or a constant.
struct Value {
  Type type = Type::u32;
  int32_t reg = -1;
  uint64_t bits = 0;  // of a constant, zero-extended

  [[nodiscard]] bool is_constant() const { return reg < 0; }
  auto operator<=>(const Value&) const = default;
};

enum class Op : uint8_t {
  // Pure: the result depends on the sources alone. Types are the result's unless said.
  add,
  sub,
  mul,
  div,
  rem,
  min,  // of a NaN and a number, the number
  max,
  fma,  // f32, f16x2
  neg,
  abs,
  bit_and,  // these four also on pred
  bit_or,
  bit_xor,
  bit_not,
  shl,      // by a u32; 32 or more shifts everything out
  shr,      // arithmetic for s32
  permute,  // (low, high, selector): prmt. Nibble i picks byte i of the result; its top bit spreads the byte's sign
  count_bits,
  count_leading_zeros,
  equal,  // pred from two of a type; only not_equal holds for NaN
  not_equal,
  less,
  less_equal,
  select,    // (pred, if true, if false)
  convert,   // numerically; f32 to an integer rounds to nearest even and saturates; u64 to u32 keeps the low bits
  bitcast,   // between 32-bit types
  mul_wide,  // u64 from two u32
  round,     // to nearest even, as f32
  exp2,      // these seven are the hardware's approximations
  log2,
  reciprocal,
  rsqrt,
  sqrt,
  sin,
  cos,
  pack_f16,    // (low f32, high f32) to f16x2
  pack_bf16,   // (low f32, high f32) to u32
  pack_e4m3,   // Hopper only: (low f32, high f32) to the low half of a u32. Rounds to nearest even, and saturates
  unpack_f16,  // f32 from half `imm` of an f16x2
  thread_index,
  block_index,  // along axis `imm`, 0 or 1
  block_count,
  shared_base,  // the address of the block's shared memory, a multiple of 1,024
  parameter,    // number `imm`

  // No effect, but the result depends on memory, variables or other lanes. Those on lanes need the whole warp.
  read,  // a copy of a variable
  /// dst: 1, 2 or 4 elements of `element_bytes` (narrow ones zero-extended, and single) from src[0] + imm, which is
  /// aligned to their total size. `mode` is a Cache.
  load,
  load_matrix,  // ldmatrix m8n8 b16 of dst.size() matrices from shared src[0] + imm; transposed if `mode` is 1
  shuffle_xor,  // (value, lane mask)
  shuffle,      // (value, source lane)
  ballot,       // u32 from pred
  warp_add,     // over the warp, of u32 or s32
  warp_min,
  warp_max,
  mma,  // dst[4] from a[4], b[2], c[4]; `mode` is an MmaKind
  /// Apple only: a matrix from shared src[0] + imm, the same in every lane, whose rows are imm2 floats apart;
  /// transposed if `mode` is 1.
  simd_load,
  simd_multiply,  // Apple only: a b + c

  // Effects.
  assign,  // dst[0], a variable, becomes src[0]
  store,   // src[1...] to src[0] + imm; sizes as for load
  /// u32 or f32 src[1] to src[0] + imm; dst, if there is one, gets the old value. Relaxed, unless `mode` is
  /// Cache::coherent: then it releases this thread's earlier accesses to the device, and acquires for its later ones.
  atomic_add,
  simd_store,  // Apple only: (at, matrix), laid out as for simd_load
  fence,       // orders this thread's memory accesses for the whole device
  begin_if,    // (pred)
  begin_else,
  end_if,
  begin_loop,
  end_loop,  // (pred): threads for which it holds go round again
  sync_warp,
  barrier,  // (id, threads): whole warps wait until that many threads have come
  /// cp.async of 16 bytes: (shared to, global from, pred). Where pred is false it writes zeros and reads nothing.
  /// Adds imm to the shared address and imm2 to the global one.
  copy_async,
  commit_copies,
  await_copies,  // until at most `imm` of this thread's committed groups are pending
  // An mbarrier is at shared src[0] + imm.
  mbarrier_init,                 // (at, count)
  mbarrier_arrive,               // (at)
  mbarrier_arrive_after_copies,  // (at): counts as an arrival once this thread's earlier copy_async have landed
  mbarrier_await,                // (at, parity): until the phase with that parity is over

  // Hopper only.
  mbarrier_expect,    // (at, bytes): arrives, and makes the phase also wait for that many bytes
  bulk_copy,          // (mbarrier at, shared to, global from, bytes), all multiples of 16; `mode` is a Cache
  bulk_prefetch,      // (global at, bytes) into L2, both multiples of 16
  fence_async_proxy,  // makes this thread's shared stores and mbarrier_init visible to bulk_copy and wgmma
  /// wgmma m64nNk16 with N = 2 * dst.size(): dst, f32 variables, += A B, or = A B where src[5] is false. A is the four
  /// registers src[0..3]; src[4] is the u64 descriptor of B, with the 128-byte swizzle, K-major unless `imm` is 1.
  /// `mode` is an MmaKind. E4M3 is k32, and always K-major.
  wgmma,
  wgmma_fence,
  wgmma_commit,
  wgmma_await,            // until at most `imm` committed groups are pending
  set_register_count,     // setmaxnreg to `imm`; raises if `mode` is 1, else lowers
  release_next_kernel,    // griddepcontrol.launch_dependents; prints nothing for sm_80
  await_previous_kernel,  // griddepcontrol.wait; prints nothing for sm_80
};

constexpr bool is_pure(Op op) { return op <= Op::parameter; }
constexpr bool has_effect(Op op) { return op >= Op::assign; }

enum class Cache : uint8_t {
  normal,
  constant,  // no kernel that may still be running writes it
  once,      // constant, and read once: the first to be evicted
  coherent,  // past L1, for what another block of this launch wrote
};

enum class MmaKind : uint8_t {
  f16,    // m16n8k16 into f32
  bf16,   // likewise
  u8_s8,  // m16n8k32, A unsigned and B signed, into s32
  e4m3,   // wgmma alone: k32 into f32, whose sums keep only about 14 bits
};

struct Inst {
  Op op{};
  std::vector<Value> dst;
  std::vector<Value> src;
  int64_t imm = 0;
  int64_t imm2 = 0;
  uint8_t mode = 0;
  uint8_t element_bytes = 0;
  std::source_location where;  // the C++ line that recorded a memory access or an effect
};

struct Parameter {
  std::string name;
  Type type{};
};

struct Kernel {
  std::string name;
  Arch arch{};
  int threads = 0;
  int blocks_per_sm = 1;  // registers are capped so that this many fit
  int shared_bytes = 0;
  std::vector<Parameter> parameters;
  std::vector<Type> registers;  // one that is the dst of `assign` is a variable; any other is written once
  std::vector<Inst> code;
};

/// Drops dead code, then puts instructions, registers and parameters in an order that does not depend on the order in
/// which the host compiler evaluated the generator's expressions.
void tidy(Kernel& kernel);

}  // namespace bitmill::gpu::ir
