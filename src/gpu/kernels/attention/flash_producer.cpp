// Each of the four producer warps brings one page of every tile into the ring.
#include "gpu/kernels/attention/flash_pipeline.h"

namespace bitmill::gpu::flash_sm90 {
namespace {

constexpr int kWordsBytes = 4 * KvPage::kTokens;  // of a page's exponents, or of one side's scales

class Producer {
 public:
  explicit Producer(const Pipeline& pipe)
      : pipe_(pipe), k_(pipe.k), page_(pipe.p.page), index_(k_.warp() % kGroupWarps), next_(k_.variable<uint32_t>()) {}

  void fill(const FlashBlock& block) const {
    const U32 row = index_ * KvPage::kTokens;
    const auto page_of = [&](U32 key) { return block.pages(key + row, KvPage::kTokens)[0]; };
    const U32 end = block.keys().last + 1;
    const Var<uint32_t> next_page = k_.variable(page_of(first_key(block)));
    for (const KvPage::Side side : {KvPage::keys, KvPage::values}) stage(block, side, *next_page, true);

    k_.loop(first_key(block), end, kTileKeys, [&](U32 key) {
      const U32 page = *next_page;
      next_page.set(page_of(key + kTileKeys));
      for (const KvPage::Side side : {KvPage::keys, KvPage::values}) {
        const Part part{block, side, page, key + row, pipe_.tile(*next_).from(row), pipe_.tiles.acquire(*next_)};
        page_.quantized() ? widen(part) : copy(part);
        stage(block, side, *next_page, key + kTileKeys < end);
        next_.add(1);
      }
    });
  }

 private:
  /// This warp's share of a tile.
  struct Part {
    const FlashBlock& block;
    KvPage::Side side;
    U32 page;
    U32 first_key;
    RowTile to;
    Mbarrier filled;
  };

  /// An f16 page is already what wgmma reads. Keys that no row sees may be anything, since their scores are replaced,
  /// but such values must be finite, so a page that has some comes row by row.
  void copy(const Part& part) const {
    const KeyRange keys = part.block.keys();
    const Bool all_seen = (part.first_key >= keys.first) & (part.first_key + (KvPage::kTokens - 1) <= keys.last);
    const auto by_rows = [&] {
      part.block.fetch({k_.lane(), kWarpSize}, part.to, part.side, part.first_key, KvPage::kTokens, {part.page}, 0,
                       pipe_.dim);
      commit_copies(k_);
      await_copies(k_, 0);
      fence_async_proxy(k_);
      arrive(part, 0);
    };
    k_.when(
        part.side == KvPage::keys ? Bool(true) : all_seen, [&] { arrive(part, KvPage::kTokens * page_.row_bytes()); },
        by_rows);
  }

  /// With bulk copies of the page's first `row_bytes`, and for keys of its exponents.
  void arrive(const Part& part, int row_bytes) const {
    const int exponent_bytes = part.side == KvPage::keys ? kWordsBytes : 0;
    k_.sync_warp();
    k_.when(k_.lane() == 0, [&] {
      if (row_bytes + exponent_bytes == 0) return part.filled.arrive();
      part.filled.expect(row_bytes + exponent_bytes);
      if (row_bytes > 0)
        part.filled.bulk_copy(part.to.start(), part.block.rows(part.page, part.side).start(), row_bytes);
      if (exponent_bytes == 0) return;
      const Ptr<uint32_t> to = pipe_.exponents(*next_) + index_ * KvPage::kTokens;
      part.filled.bulk_copy(to.as<uint8_t>(), part.block.exponents(part.page, 0), exponent_bytes);
    });
  }

  [[nodiscard]] U32 stage_index(KvPage::Side side) const { return index_ * 2 + int{side}; }
  [[nodiscard]] Bytes staged(KvPage::Side side) const {
    return pipe_.staging + stage_index(side) * pipe_.staged_bytes();
  }

  /// An int8 page comes to shared memory a tile ahead, so that widening it waits for nothing.
  void stage(const FlashBlock& block, KvPage::Side side, U32 page, Bool wanted) const {
    if (!page_.quantized()) return;
    k_.when(wanted & (k_.lane() == 0), [&] {
      const Mbarrier landed = pipe_.staged[stage_index(side)];
      const int bytes = pipe_.staged_bytes() - kWordsBytes;
      landed.expect(pipe_.staged_bytes());
      landed.bulk_copy(staged(side), block.rows(page, side).start(), bytes);
      landed.bulk_copy(staged(side) + bytes, page_.scale(block.head(page), int{side}, 0).as<uint8_t>(), kWordsBytes);
    });
  }

  /// A lane takes a token. Any bytes are finite numbers, so a scale of zero clears one that no row sees.
  void widen(const Part& part) const {
    const U32 token = k_.lane();
    const Bytes start = staged(part.side);
    pipe_.staged[stage_index(part.side)].await(*next_ / 2 % 2);
    const F32 stored_scale = ((start + (pipe_.staged_bytes() - kWordsBytes)).as<float>() + token).load();
    const F32 scale = select(part.block.keys().has(part.first_key + token), stored_scale, F32(0.0F));
    k_.loop(0, pipe_.dim, RowTile::kUnitBytes, [&](U32 column) {  // unrolled, it would spill
      const Vals<uint32_t> codes = RowTile::swizzled(start, pipe_.dim).at(token, column).as<uint32_t>().load(4);
      for (const int half : {0, 1}) {
        const Bytes to = part.to.at(token, column * 2 + half * RowTile::kUnitBytes);
        to.as<uint32_t>().store(widen_kv_bytes(slice(codes, 2 * half, 2), scale));
      }
    });
    fence_async_proxy(k_);
    arrive(part, 0);
  }

  const Pipeline& pipe_;
  KernelBuilder& k_;
  const KvPage& page_;
  U32 index_;           // of this warp among the producers
  Var<uint32_t> next_;  // the number of the tile
};

}  // namespace

void produce(const Pipeline& pipe) {
  KernelBuilder& k = pipe.k;
  const Producer producer(pipe);
  pipe.for_each_block(true, [&](const FlashBlock& block, U32 queries) {
    k.when(k.thread_index() == kConsumerWarps * kWarpSize, [&] {
      const Mbarrier filled = pipe.queries.acquire(queries);
      const U32 bytes = block.row_count() * PackedQuery::pitch(pipe.dim);
      filled.expect(bytes);
      filled.bulk_copy(pipe.queries.at(queries), block.queries(), bytes);
    });
    producer.fill(block);
  });
}

}  // namespace bitmill::gpu::flash_sm90
