#include "gpu/lang/async.h"

#include "base/error.h"

namespace bitmill::gpu {

using ir::Op;

void copy_async(Bytes to, Bytes from, Bool valid, Where where) {
  const Address& target = to.address();
  const Address& source = from.address();
  target.recorder->append({.op = Op::copy_async,
                           .src = {target.base, source.base, valid.raw()},
                           .imm = target.offset,
                           .imm2 = source.offset,
                           .where = where});
}

void commit_copies(KernelBuilder& k, Where where) { k.effect(Op::commit_copies, {}, 0, where); }
void await_copies(KernelBuilder& k, int pending, Where where) { k.effect(Op::await_copies, {}, pending, where); }

void Mbarrier::emit(Op op, std::vector<ir::Value> operands, Where where, ir::Cache cache) const {
  const Address& at = at_.address();
  operands.insert(operands.begin(), at.base);
  at.recorder->append(
      {.op = op, .src = std::move(operands), .imm = at.offset, .mode = static_cast<uint8_t>(cache), .where = where});
}

void Mbarrier::init(U32 arrivals, Where where) const { emit(Op::mbarrier_init, {arrivals.raw()}, where); }
void Mbarrier::arrive(Where where) const { emit(Op::mbarrier_arrive, {}, where); }
void Mbarrier::arrive_after_copies(Where where) const { emit(Op::mbarrier_arrive_after_copies, {}, where); }
void Mbarrier::await(U32 parity, Where where) const { emit(Op::mbarrier_await, {parity.raw()}, where); }
void Mbarrier::expect(U32 bytes, Where where) const { emit(Op::mbarrier_expect, {bytes.raw()}, where); }

void Mbarrier::bulk_copy(Bytes to, Bytes from, U32 bytes, Where where) const {
  emit(Op::bulk_copy, {to.address().value(), from.address().value(), bytes.raw()}, where, from.address().cache);
}

void bulk_prefetch(Bytes at, U32 bytes, Where where) {
  at.address().recorder->append({.op = Op::bulk_prefetch, .src = {at.address().value(), bytes.raw()}, .where = where});
}

void fence_async_proxy(KernelBuilder& k, Where where) { k.effect(Op::fence_async_proxy, {}, 0, where); }

// A descriptor counts in 16 bytes: the address from bit 0, the "leading" offset from bit 16, and the distance between
// groups of 8 rows from bit 32. Bit 62 selects the 128-byte swizzle.
SwizzledTile::SwizzledTile(Bytes start, bool transposed, int block_bytes, int group_bytes) : transposed_(transposed) {
  const U32 address(start.address().recorder, start.address().value());
  const uint64_t layout = static_cast<uint64_t>(group_bytes / 16) << 32 | uint64_t{1} << 62;
  descriptor_ = convert<uint64_t>((address & 0x3FFFF) >> 4 | block_bytes / 16 << 16) | layout;
}

SwizzledTile SwizzledTile::operator+(int bytes) const {
  SwizzledTile moved = *this;
  moved.descriptor_ = descriptor_ + bytes / 16;
  return moved;
}

void wgmma(const Vars<float>& sums, const Vals<uint32_t>& a, const SwizzledTile& b, ir::MmaKind kind, Bool accumulate,
           Where where) {
  invariant(a.size() == 4 && sums.size() % 4 == 0, "wgmma takes whole fragments", where);
  ir::Inst inst{.op = Op::wgmma, .imm = int{b.transposed()}, .mode = static_cast<uint8_t>(kind), .where = where};
  for (const Var<float>& sum : sums) inst.dst.push_back(sum.raw());
  for (const U32& v : a) inst.src.push_back(v.raw());
  inst.src.push_back(b.descriptor().raw());
  inst.src.push_back(accumulate.raw());
  b.descriptor().recorder()->append(std::move(inst));
}

void fence_wgmma(KernelBuilder& k, Where where) { k.effect(Op::wgmma_fence, {}, 0, where); }
void commit_wgmma(KernelBuilder& k, Where where) { k.effect(Op::wgmma_commit, {}, 0, where); }
void await_wgmma(KernelBuilder& k, int pending, Where where) { k.effect(Op::wgmma_await, {}, pending, where); }

void lower_register_count(KernelBuilder& k, int count, Where where) {
  k.effect(Op::set_register_count, {}, count, where);
}

void raise_register_count(KernelBuilder& k, int count, Where where) {
  k.recorder().append({.op = Op::set_register_count, .imm = count, .mode = 1, .where = where});
}

}  // namespace bitmill::gpu
