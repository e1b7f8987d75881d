// What the two roles of flash attention with wgmma share: the rings in shared memory, and the order of the blocks.
#pragma once

#include "gpu/kernels/attention/flash.h"
#include "gpu/kernels/attention/packed_head.h"

namespace bitmill::gpu::flash_sm90 {

constexpr int kGroupWarps = 4;
constexpr int kConsumerWarps = 2 * kGroupWarps;
constexpr int kBlockRows = kConsumerWarps * kFragmentRows;
constexpr int kTileKeys = kGroupWarps * KvPage::kTokens;  // a page for each warp that copies
constexpr int kRingBytes = 128 << 10;
constexpr int kMostSlots = 8;  // with heads of 64

/// Buffers that the producers fill and the consumers empty. What goes through them is numbered from 0.
class Ring {
 public:
  Ring(KernelBuilder& k, int slots, int slot_bytes, int producers)
      : k_(k),
        slots_(slots),
        slot_bytes_(slot_bytes),
        memory_(k.shared<uint8_t>(slots * slot_bytes, 1024)),
        filled_(Mbarrier::allocate(k, slots)),
        emptied_(Mbarrier::allocate(k, slots)) {
    k.when(k.thread_index() < slots, [&] {
      filled_[k.thread_index()].init(producers);
      emptied_[k.thread_index()].init(kConsumerWarps);
    });
  }

  [[nodiscard]] Bytes at(U32 number) const { return memory_ + number % slots_ * slot_bytes_; }

  /// Waits for the slot to be free. Each producer then arrives once at the barrier that this returns.
  [[nodiscard]] Mbarrier acquire(U32 number) const {
    emptied_[number % slots_].await((number / slots_ + 1) % 2);
    return filled_[number % slots_];
  }

  void await(U32 number) const { filled_[number % slots_].await(number / slots_ % 2); }
  void release(U32 number) const {
    k_.sync_warp();
    k_.when(k_.lane() == 0, [&] { emptied_[number % slots_].arrive(); });
  }

 private:
  KernelBuilder& k_;
  int slots_;
  int slot_bytes_;
  Bytes memory_;
  Mbarrier filled_;
  Mbarrier emptied_;
};

/// What the two roles share.
struct Pipeline {
  Pipeline(KernelBuilder& builder, const FlashAttentionProblem& problem)
      : k(builder),
        p(problem),
        dim(problem.page.head_dim),
        queries(k, 1, kBlockRows * PackedQuery::pitch(dim), 1),
        all_exponents(k.shared<uint32_t>(kMostSlots * kTileKeys)),
        turns(Mbarrier::allocate(k, 2)),
        staging(k.shared<uint8_t>(p.page.quantized() ? 2 * kGroupWarps * staged_bytes() : 0, RowTile::kLineBytes)),
        staged(Mbarrier::allocate(k, 2 * kGroupWarps)),
        tiles(k, kRingBytes / tile_bytes(), tile_bytes(), kGroupWarps) {
    k.when(k.thread_index() < 2, [&] { turns[k.thread_index()].init(kGroupWarps); });
    k.when(k.thread_index() < 2 * kGroupWarps, [&] { staged[k.thread_index()].init(1); });
    fence_async_proxy(k);
    k.sync_block();
  }

  [[nodiscard]] int tile_bytes() const { return kTileKeys * 2 * dim; }
  /// One side of an int8 page, and then its scales.
  [[nodiscard]] int staged_bytes() const { return KvPage::kTokens * (dim + 4); }
  [[nodiscard]] RowTile tile(U32 number) const { return RowTile::swizzled(tiles.at(number), 2 * dim); }
  /// They come with the keys, but are read after the keys' slot is released, so they go round half as often.
  [[nodiscard]] Ptr<uint32_t> exponents(U32 number) const {
    return all_exponents + number / 2 % kMostSlots * kTileKeys;
  }

  /// Blocks come longest first, so dealing them back and forth gives each SM about the same work. `body` also gets the
  /// number of the block's queries.
  void for_each_block(bool reports_faults, const std::function<void(const FlashBlock&, U32)>& body) const {
    const U32 blocks = k.scalar<uint32_t>("blocks");
    const auto number = [&](U32 round) {
      return round * k.block_count() + select(round % 2 == 0, k.block_index(), k.block_count() - 1 - k.block_index());
    };
    const Var<uint32_t> round = k.variable<uint32_t>();
    const Var<uint32_t> done = k.variable<uint32_t>();
    k.repeat([&] {
      const FlashBlock block(k, p, kBlockRows, number(*round));
      k.await_previous_kernel();
      k.when(block.has_rows(), [&] {
        body(block, *done);
        done.add(1);
      });
      if (reports_faults) block.report_faults();
      round.add(1);
      return number(*round) < blocks;
    });
  }

  KernelBuilder& k;
  const FlashAttentionProblem& p;
  int dim;
  Ring queries;
  Ptr<uint32_t> all_exponents;
  Mbarrier turns;
  Bytes staging;  // [producer][side], for an int8 cache
  Mbarrier staged;
  Ring tiles;  // keys and values in turn
};

inline U32 first_key(const FlashBlock& block) { return block.keys().first / kTileKeys * kTileKeys; }

/// The role of the last warpgroup: it fills the rings.
void produce(const Pipeline& pipe);

}  // namespace bitmill::gpu::flash_sm90
