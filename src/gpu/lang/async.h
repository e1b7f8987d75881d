// Work that goes on while the thread does: copies into shared memory, the barriers that track them, and wgmma.
#pragma once

#include "gpu/lang/builder.h"

namespace bitmill::gpu {

/// 16 aligned bytes from global to shared memory, or zeros where `valid` is false.
void copy_async(Bytes to, Bytes from, Bool valid = true, Where where = Where::current());
void commit_copies(KernelBuilder& k, Where where = Where::current());
/// Until at most `pending` of this thread's committed groups are in flight.
void await_copies(KernelBuilder& k, int pending, Where where = Where::current());

/// A barrier in shared memory. A phase ends when it has had its count of arrivals and all the bytes it expects.
class Mbarrier {
 public:
  explicit Mbarrier(Bytes at) : at_(at) {}
  /// The first of `count`.
  static Mbarrier allocate(KernelBuilder& k, int count) { return Mbarrier(k.shared<uint8_t>(8 * count, 8)); }
  Mbarrier operator[](U32 index) const { return Mbarrier(at_ + index * 8); }

  void init(U32 arrivals, Where where = Where::current()) const;
  void arrive(Where where = Where::current()) const;
  /// Arrives once this thread's earlier `copy_async` have landed.
  void arrive_after_copies(Where where = Where::current()) const;
  /// Until the phase with this parity has ended. On a new barrier, parity 1 has.
  void await(U32 parity, Where where = Where::current()) const;

  /// Hopper: arrives, and makes the phase wait for `bytes` more.
  void expect(U32 bytes, Where where = Where::current()) const;
  /// Hopper: one thread copies a multiple of 16 aligned bytes, which count toward what this barrier expects.
  void bulk_copy(Bytes to, Bytes from, U32 bytes, Where where = Where::current()) const;

 private:
  void emit(ir::Op op, std::vector<ir::Value> operands, Where where, ir::Cache cache = {}) const;

  Bytes at_;
};

// The rest is for Hopper alone.

/// Asks L2 for a multiple of 16 aligned bytes of global memory. Nothing waits for them.
void bulk_prefetch(Bytes at, U32 bytes, Where where = Where::current());

/// Between this thread's writes to shared memory and the barrier after which a bulk copy or wgmma touches them.
void fence_async_proxy(KernelBuilder& k, Where where = Where::current());

/// The B operand of wgmma: rows of 128 bytes from a 1,024-aligned address, in which row r has its 16-byte chunk c at
/// place c ^ (r % 8). A row is 64 values of k for one n; or, if `transposed`, 64 values of n for one k, with the next
/// 64 values of n lying `block_bytes` further on. Each eight rows start `group_bytes` after the eight before.
class SwizzledTile {
 public:
  static constexpr int kRowBytes = 128;

  explicit SwizzledTile(Bytes start, bool transposed = false, int block_bytes = 16, int group_bytes = 8 * kRowBytes);
  /// Moves along a row, or by a multiple of 8 rows.
  SwizzledTile operator+(int bytes) const;

  [[nodiscard]] U64 descriptor() const { return descriptor_; }
  [[nodiscard]] bool transposed() const { return transposed_; }

 private:
  U64 descriptor_;
  bool transposed_;
};

/// Four warps add a (64x16) times b (16xN) to `sums`, or overwrite them unless `accumulate`. Warp w has rows 16 w on.
/// `a` is an mma A fragment and `sums` N / 8 mma C fragments. Neither may be touched until `await_wgmma`.
/// E4M3 operands are twice as deep.
void wgmma(const Vars<float>& sums, const Vals<uint32_t>& a, const SwizzledTile& b, ir::MmaKind kind = ir::MmaKind::f16,
           Bool accumulate = true, Where where = Where::current());
/// Between writing the registers that a wgmma uses and the wgmma.
void fence_wgmma(KernelBuilder& k, Where where = Where::current());
void commit_wgmma(KernelBuilder& k, Where where = Where::current());
void await_wgmma(KernelBuilder& k, int pending, Where where = Where::current());

/// Four warps trade registers with the rest of the block. Each role must be one branch of a single `when`.
void lower_register_count(KernelBuilder& k, int count, Where where = Where::current());
void raise_register_count(KernelBuilder& k, int count, Where where = Where::current());

}  // namespace bitmill::gpu
