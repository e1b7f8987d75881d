// Flash attention with wgmma. One warpgroup copies tiles into a ring, and two take 64 rows each. The two take turns to
// start the scores of a tile and the values of the one before it, so that the tensor cores work through each softmax.
//
// The launch has a block for each SM, which goes through many FlashBlocks: the copies run ahead into the next one.
#include "base/sizes.h"
#include "gpu/kernels/attention/flash.h"
#include "gpu/lang/async.h"

namespace bitmill::gpu {
namespace {

constexpr int kGroupRows = 64;
constexpr int kGroupWarps = 4;
constexpr int kConsumerWarps = 2 * kGroupWarps;
constexpr int kBlockRows = 2 * kGroupRows;
constexpr int kTileKeys = kBlockRows;  // so that the queries are a tile too
constexpr int kStep = 16;
constexpr int kLineColumns = SharedRows::kLineBytes / 2;

/// Tiles are numbered in the order of their copies: a block's queries, then its keys and values in turn.
class TileRing {
 public:
  TileRing(KernelBuilder& k, int rows, int columns)
      : k_(k),
        rows_(rows),
        tile_bytes_(2 * rows * columns),
        slots_(std::min(8, (k.target().shared_bytes_per_block - 4096) / tile_bytes_)),
        tiles_(k.shared<uint8_t>(slots_ * tile_bytes_, 1024)),
        filled_(Mbarrier::allocate(k, slots_)),
        emptied_(Mbarrier::allocate(k, slots_)) {
    k.when(k.thread_index() < slots_, [&] {
      filled_[k.thread_index()].init(kCopyThreads);
      emptied_[k.thread_index()].init(kConsumerWarps);
    });
  }

  [[nodiscard]] SharedRows tile(U32 number) const {
    return {tiles_ + number % slots_ * tile_bytes_, SharedRows::kLineBytes, rows_ * SharedRows::kLineBytes, true};
  }

  /// Starts the copies of a tile, and hands over the one before it.
  void fill(U32 number, const std::function<void(const SharedRows&)>& copy) const {
    emptied_[number % slots_].await((number / slots_ + 1) % 2);
    copy(tile(number));
    commit_copies(k_);
    hand_over(number, 1);
  }
  /// Hands over the tile before `number`, after which `pending` more have been started.
  void hand_over(U32 number, int pending) const {
    await_copies(k_, pending);
    fence_async_proxy(k_);
    k_.when(number > 0, [&] { filled_[(number - 1) % slots_].arrive(); });
  }

  void await(U32 number) const { filled_[number % slots_].await(number / slots_ % 2); }
  void release(U32 number) const {
    k_.sync_warp();
    k_.when(k_.lane() == 0, [&] { emptied_[number % slots_].arrive(); });
  }

 private:
  KernelBuilder& k_;
  int rows_;
  int tile_bytes_;
  int slots_;
  Bytes tiles_;
  Mbarrier filled_;
  Mbarrier emptied_;
};

class FlashAttention {
 public:
  FlashAttention(const FlashAttentionProblem& problem, const Target& target)
      : p_(problem),
        dim_(problem.page.head_dim),
        k_("flash_attention_wgmma", target, {.threads = kConsumerWarps * kWarpSize + kCopyThreads}),
        ring_(k_, kTileKeys, dim_),
        turns_(Mbarrier::allocate(k_, 2)) {}

  Kernel generate() {
    k_.release_next_kernel();
    k_.when(k_.thread_index() < 2, [&] { turns_[k_.thread_index()].init(kGroupWarps); });
    k_.sync_block();
    const int producer_registers = p_.page.quantized() ? 56 : 40;
    k_.when(
        k_.warp() >= kConsumerWarps,
        [&] {
          lower_register_count(k_, producer_registers);
          produce();
        },
        [&] {
          raise_register_count(k_, (504 - producer_registers) / 2);
          consume();
        });
    return k_.finish();
  }

 private:
  /// Blocks come longest first, so dealing them back and forth gives each SM about the same work.
  void for_each_block(const std::function<void(const FlashBlock&)>& body) {
    const U32 blocks = k_.scalar<uint32_t>("blocks");
    const Var<uint32_t> number = k_.variable(k_.block_index());
    const Var<uint32_t> stride = k_.variable(2 * (k_.block_count() - k_.block_index()) - 1);
    k_.repeat([&] {
      const FlashBlock block(k_, p_, kBlockRows, *number);
      k_.await_previous_kernel();
      body(block);
      number.add(*stride);
      stride.set(2 * k_.block_count() - *stride);
      return *number < blocks;
    });
  }

  [[nodiscard]] U32 first_key(const FlashBlock& block) const { return block.keys().first / kTileKeys * kTileKeys; }

  void produce() {
    const U32 thread = k_.thread_index() % kCopyThreads;
    const Var<uint32_t> next = k_.variable<uint32_t>();
    const auto fill = [&](const std::function<void(const SharedRows&)>& copy) {
      ring_.fill(*next, copy);
      next.add(1);
    };
    for_each_block([&](const FlashBlock& block) {
      k_.when(block.has_rows(), [&] {
        fill([&](const SharedRows& to) { block.fetch_queries(thread, to, 0, kBlockRows); });
        k_.loop(first_key(block), block.keys().last + 1, kTileKeys, [&](U32 key) {
          const Vals<uint32_t> pages = block.pages(key, kTileKeys);
          for (const KvPage::Side side : {KvPage::keys, KvPage::values}) {
            fill([&](const SharedRows& to) { block.fetch(thread, to, side, key, kTileKeys, pages, 0, dim_); });
          }
        });
      });
      block.report_faults();
    });
    ring_.hand_over(*next, 0);
  }

  void consume() {
    const Var<uint32_t> next = k_.variable<uint32_t>();
    const Var<uint32_t> turn = k_.variable(1 - k_.warp() / kGroupWarps);
    for_each_block([&](const FlashBlock& block) { k_.when(block.has_rows(), [&] { attend(block, next, turn); }); });
  }

  void attend(const FlashBlock& block, const Var<uint32_t>& next, const Var<uint32_t>& turn) {
    const Vals<uint32_t> queries = take_queries(next);
    const FlashRows rows(k_, p_, block, k_.warp() * kStep, dim_);
    const Vars<float> scores = k_.variables<float>(kTileKeys / 2);
    const Vars<uint32_t> weights = k_.variables<uint32_t>(kTileKeys / 4);
    const Vars<float> factors = k_.variables<float>(2);

    start_scores(*next, queries, scores);
    await_wgmma(k_, 0);
    ring_.release(*next);
    assign(factors, rows.weigh(scores, first_key(block)));
    assign(weights, weight_fragments(scores));
    k_.loop(first_key(block) + kTileKeys, block.keys().last + 1, kTileKeys, [&](U32 key) {
      const U32 earlier_values = *next + 1;
      next.add(2);
      const U32 group = k_.warp() / kGroupWarps;
      turns_[group].await(*turn);
      start_scores(*next, queries, scores);
      rows.rescale(read(factors));
      start_values(earlier_values, read(weights), rows.sums());
      k_.when(k_.lane() == 0, [&] { turns_[1 - group].arrive(); });
      turn.set(*turn ^ 1);
      await_wgmma(k_, 1);
      ring_.release(*next);
      assign(factors, rows.weigh(scores, key));
      ring_.await(*next + 1);  // needed only later, but keeps ptxas from moving the next wait above the softmax
      await_wgmma(k_, 0);
      ring_.release(earlier_values);
      assign(weights, weight_fragments(scores));
    });
    rows.rescale(read(factors));
    start_values(*next + 1, read(weights), rows.sums());
    await_wgmma(k_, 0);
    ring_.release(*next + 1);
    next.add(2);
    rows.write();
  }

  /// This warp's rows as A fragments.
  Vals<uint32_t> take_queries(const Var<uint32_t>& next) {
    const U32 row = k_.warp() * kStep + k_.lane() % 16;
    const SharedRows tile = ring_.tile(*next);
    ring_.await(*next);
    Vals<uint32_t> fragments;
    for (int d = 0; d < dim_; d += kStep) {
      const Bytes at = tile.at(row, d % kLineColumns / 8 + k_.lane() / 16) + d / kLineColumns * tile.line_pitch;
      for (const U32& v : load_matrices(at, 4)) fragments.push_back(v);
    }
    ring_.release(*next);
    next.add(1);
    return fragments;
  }

  void start_scores(U32 number, const Vals<uint32_t>& queries, const Vars<float>& scores) {
    const SharedRows tile = ring_.tile(number);
    const SwizzledTile keys(tile.start);
    ring_.await(number);
    fence_wgmma(k_);
    for (int d = 0; d < dim_; d += kStep) {
      wgmma(scores, slice(queries, d / 4, 4), keys + (d / kLineColumns * tile.line_pitch + d % kLineColumns * 2),
            ir::MmaKind::f16, d > 0);
    }
    commit_wgmma(k_);
  }

  void start_values(U32 number, const Vals<uint32_t>& weights, const Vars<float>& sums) {
    const SharedRows tile = ring_.tile(number);
    const SwizzledTile values(tile.start, true, tile.line_pitch);
    ring_.await(number);
    fence_wgmma(k_);
    for (int n = 0; n < kTileKeys; n += kStep) wgmma(sums, slice(weights, n / 4, 4), values + n * tile.pitch);
    commit_wgmma(k_);
  }

  FlashAttentionProblem p_;
  int dim_;
  KernelBuilder k_;
  TileRing ring_;
  Mbarrier turns_;
};

Kernel flash_attention(const FlashAttentionProblem& problem, const Target& target) {
  return FlashAttention(problem, target).generate();
}

}  // namespace

void launch_flash_sm90(const FlashAttentionProblem& problem, int64_t rows, int64_t sequences, Args args, Plan& plan) {
  const int64_t blocks = FlashBlock::count(problem, kBlockRows, rows, sequences);
  plan.launch(flash_attention, problem, {std::min<int64_t>(blocks, plan.target().sm_count)},
              args.integer("blocks", blocks));
}

}  // namespace bitmill::gpu
