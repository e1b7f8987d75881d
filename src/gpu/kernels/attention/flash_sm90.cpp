// Flash attention with wgmma. One warpgroup copies tiles into a ring, and two take 64 rows each. The two take turns to
// start the scores of a tile and the values of the one before it, so that the tensor cores work through each softmax.
//
// The launch has a block for each SM, which goes through many FlashBlocks: the copies run ahead into the next one.
#include "gpu/kernels/attention/flash_rows.h"
#include "gpu/kernels/attention/packed_head.h"

namespace bitmill::gpu {
namespace {

constexpr int kGroupWarps = 4;
constexpr int kConsumerWarps = 2 * kGroupWarps;
constexpr int kBlockRows = kConsumerWarps * kFragmentRows;
constexpr int kTileKeys = kGroupWarps * KvPage::kTokens;  // a page for each warp that copies
constexpr int kMostSlots = 8;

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
        tiles(k, std::min(kMostSlots, (k.target().shared_bytes_per_block - k.shared_bytes() - 2048) / tile_bytes()),
              tile_bytes(), kGroupWarps) {
    k.when(k.thread_index() < 2, [&] { turns[k.thread_index()].init(kGroupWarps); });
    fence_async_proxy(k);
    k.sync_block();
  }

  [[nodiscard]] int tile_bytes() const { return kTileKeys * 2 * dim; }
  [[nodiscard]] Rows tile(U32 number) const { return Rows::swizzled(tiles.at(number), 2 * dim); }
  /// They come with the keys, but are read after the keys' slot is released, so they go round half as often.
  [[nodiscard]] Ptr<uint32_t> exponents(U32 number) const {
    return all_exponents + number / 2 % kMostSlots * kTileKeys;
  }

  /// Blocks come longest first, so dealing them back and forth gives each SM about the same work. `body` also gets the
  /// number of the block's queries.
  void for_each_block(bool reports_faults, const std::function<void(const FlashBlock&, U32)>& body) const {
    const U32 blocks = k.scalar<uint32_t>("blocks");
    const Var<uint32_t> number = k.variable(k.block_index());
    const Var<uint32_t> stride = k.variable(2 * (k.block_count() - k.block_index()) - 1);
    const Var<uint32_t> done = k.variable<uint32_t>();
    k.repeat([&] {
      const FlashBlock block(k, p, kBlockRows, *number);
      k.await_previous_kernel();
      k.when(block.has_rows(), [&] {
        body(block, *done);
        done.add(1);
      });
      if (reports_faults) block.report_faults();
      number.add(*stride);
      stride.set(2 * k.block_count() - *stride);
      return *number < blocks;
    });
  }

  KernelBuilder& k;
  const FlashAttentionProblem& p;
  int dim;
  Ring queries;
  Ptr<uint32_t> all_exponents;
  Mbarrier turns;
  Ring tiles;  // keys and values in turn
};

U32 first_key(const FlashBlock& block) { return block.keys().first / kTileKeys * kTileKeys; }

/// One warp's page of tile `number`, from key `first` on. An f16 page is already what wgmma reads, and takes one bulk
/// copy. Keys that no row sees may be anything, since their scores are replaced; such values must be finite.
void copy_page(const Pipeline& pipe, const FlashBlock& block, U32 number, KvPage::Side side, U32 first, U32 page) {
  KernelBuilder& k = pipe.k;
  const U32 row = k.warp() % kGroupWarps * KvPage::kTokens;
  const Rows to = pipe.tile(number).from(row);
  const Mbarrier filled = pipe.tiles.acquire(number);
  const auto arrive = [&](bool copies_rows) {
    const int row_bytes = copies_rows ? KvPage::kTokens * 2 * pipe.dim : 0;
    const int exponent_bytes = side == KvPage::keys ? KvPage::kTokens * 4 : 0;
    k.sync_warp();
    k.when(k.lane() == 0, [&] {
      if (row_bytes + exponent_bytes == 0) return filled.arrive();
      filled.expect(row_bytes + exponent_bytes);
      if (row_bytes > 0) filled.bulk_copy(to.start(), block.rows(page, side).start(), row_bytes);
      if (exponent_bytes == 0) return;
      filled.bulk_copy((pipe.exponents(number) + row).as<uint8_t>(), block.exponents(page, 0), exponent_bytes);
    });
  };
  const auto by_rows = [&] {
    block.fetch({k.lane(), kWarpSize}, to, side, first, KvPage::kTokens, {page}, 0, pipe.dim);
    commit_copies(k);
    await_copies(k, 0);
    fence_async_proxy(k);
    arrive(false);
  };
  const Bool all_seen = (first >= block.keys().first) & (first + (KvPage::kTokens - 1) <= block.keys().last);
  const Bool in_bulk = pipe.p.page.quantized() ? Bool(false) : side == KvPage::keys ? Bool(true) : all_seen;
  k.when(in_bulk, [&] { arrive(true); }, by_rows);
}

void produce(const Pipeline& pipe) {
  KernelBuilder& k = pipe.k;
  const Var<uint32_t> next = k.variable<uint32_t>();
  pipe.for_each_block(true, [&](const FlashBlock& block, U32 queries) {
    k.when(k.thread_index() == kConsumerWarps * kWarpSize, [&] {
      const Mbarrier filled = pipe.queries.acquire(queries);
      const U32 bytes = block.row_count() * PackedQuery::pitch(pipe.dim);
      filled.expect(bytes);
      filled.bulk_copy(pipe.queries.at(queries), block.queries(), bytes);
    });
    k.loop(first_key(block), block.keys().last + 1, kTileKeys, [&](U32 key) {
      const U32 first = key + k.warp() % kGroupWarps * KvPage::kTokens;
      const U32 page = block.pages(first, KvPage::kTokens)[0];
      copy_page(pipe, block, *next, KvPage::keys, first, page);
      copy_page(pipe, block, *next + 1, KvPage::values, first, page);
      next.add(2);
    });
  });
}

void start_scores(const Pipeline& pipe, U32 number, const std::vector<FragmentA>& queries, const VarFragmentC& scores) {
  const Rows tile = pipe.tile(number);
  const SwizzledTile keys(tile.start(), false, 16, tile.group_bytes());
  pipe.tiles.await(number);
  fence_wgmma(pipe.k);
  for (int step = 0; step < std::ssize(queries); ++step) {
    const int byte = 2 * kFragmentDepth * step;
    wgmma(scores, queries[step], keys + (byte / Rows::kLineBytes * Rows::kBlockBytes + byte % Rows::kLineBytes),
          step > 0);
  }
  commit_wgmma(pipe.k);
}

void start_values(const Pipeline& pipe, U32 number, const Vals<uint32_t>& weights, const VarFragmentC& sums) {
  const Rows tile = pipe.tile(number);
  const SwizzledTile values(tile.start(), true, Rows::kBlockBytes, tile.group_bytes());
  pipe.tiles.await(number);
  fence_wgmma(pipe.k);
  for (int n = 0; n < kTileKeys; n += kFragmentDepth) {
    wgmma(sums, FragmentA(slice(weights, n / 4, 4)), values + n / Rows::kGroupRows * tile.group_bytes());
  }
  commit_wgmma(pipe.k);
}

void consume(const Pipeline& pipe) {
  KernelBuilder& k = pipe.k;
  const U32 group = k.warp() / kGroupWarps;
  const Var<uint32_t> next = k.variable<uint32_t>();
  const Var<uint32_t> turn = k.variable(1 - group);
  pipe.for_each_block(false, [&](const FlashBlock& block, U32 number) {
    // The queries go into registers, which frees their buffer for the next block's.
    const FlashRows rows(k, pipe.p, block, k.warp() * kFragmentRows, pipe.dim);
    const Rows shared_queries = PackedQuery::rows(pipe.queries.at(number), pipe.dim);
    pipe.queries.await(number);
    std::vector<FragmentA> queries;
    for (int d = 0; d < pipe.dim; d += kFragmentDepth) {
      queries.push_back(load_a(k.lane(), Major::k, [&](U32 line, U32 column) {
        return shared_queries.at(block.real_row(k.warp() * kFragmentRows + line), 2 * d, column * 2);
      }));
    }
    const FlashRows::PerRow units = rows.load_units(shared_queries);
    pipe.queries.release(number);

    const VarFragmentC scores(k, kTileKeys);
    const Vars<uint32_t> weights = k.variables<uint32_t>(kTileKeys / 4);
    const auto weigh = [&](U32 key, int pending) {
      const TileExponents exponents(k, pipe.exponents(*next), kTileKeys);
      await_wgmma(k, pending);
      pipe.tiles.release(*next);
      return rows.weigh(scores, units, exponents, key);
    };
    const auto keep_weights = [&] {
      int first = 0;
      for (const FragmentA& step : to_a(*scores)) assign(slice(weights, 4 * first++, 4), step.registers());
    };

    // The first tile has no values before it, and no sums to rescale.
    start_scores(pipe, *next, queries, scores);
    weigh(first_key(block), 0);
    keep_weights();

    k.loop(first_key(block) + kTileKeys, block.keys().last + 1, kTileKeys, [&](U32 key) {
      const U32 earlier_values = *next + 1;
      next.add(2);
      pipe.turns[group].await(*turn);
      start_scores(pipe, *next, queries, scores);
      start_values(pipe, earlier_values, read(weights), rows.sums());
      k.when(k.lane() == 0, [&] { pipe.turns[1 - group].arrive(); });
      turn.set(*turn ^ 1);

      const FlashRows::PerRow factors = weigh(key, 1);
      await_wgmma(k, 0);
      pipe.tiles.release(earlier_values);
      rows.rescale(factors);
      keep_weights();
    });

    start_values(pipe, *next + 1, read(weights), rows.sums());
    await_wgmma(k, 0);
    pipe.tiles.release(*next + 1);
    next.add(2);
    rows.write();
  });
}

Kernel flash_attention(const FlashAttentionProblem& problem, const Target& target) {
  KernelBuilder k("flash_attention_wgmma", target, {.threads = (kConsumerWarps + kGroupWarps) * kWarpSize});
  k.release_next_kernel();
  const Pipeline pipe(k, problem);
  const int producer_registers = problem.page.quantized() ? 56 : 40;
  k.when(
      k.warp() >= kConsumerWarps,
      [&] {
        lower_register_count(k, producer_registers);
        produce(pipe);
      },
      [&] {
        raise_register_count(k, (504 - producer_registers) / 2);
        consume(pipe);
      });
  return k.finish();
}

}  // namespace

void launch_flash_sm90(const FlashAttentionProblem& problem, int64_t rows, int64_t sequences, Args args, Plan& plan) {
  const int64_t blocks = FlashBlock::count(problem, kBlockRows, rows, sequences);
  plan.launch(flash_attention, problem, {std::min<int64_t>(blocks, plan.target().sm_count)},
              args.integer("blocks", blocks));
}

}  // namespace bitmill::gpu
