// The indexer of sparse attention, in three launches: store the keys, score the blocks, keep the best. It needs no
// tensor cores, so every GPU runs it. A page is a plain row of f16 for each token, and then each row's f32 factor.
#include "ops/choose_blocks.h"

#include "gpu/kernels/attention/paged_cache.h"
#include "gpu/kernels/attention/variant.h"
#include "gpu/kernels/common/excess.h"
#include "gpu/kernels/common/math.h"
#include "gpu/kernels/common/radix_select.h"
#include "gpu/kernels/common/tensor_ref.h"
#include "gpu/kernels/lower.h"

namespace bitmill::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kKeyLanes = 4;  // that share a key when it is scored
constexpr int kKeysAtOnce = kThreads / kKeyLanes;

struct IndexProblem {
  KvPage page;
  int heads = 0;
  int block_size = 0;
  int pairs = 0;
  bool adjacent = false;
  TensorKind q, k;

  auto operator<=>(const IndexProblem&) const = default;
  [[nodiscard]] int dim() const { return page.head_dim; }
  [[nodiscard]] Ptr<uint16_t> halves(Bytes start, U32 slot) const { return start.as<uint16_t>() + slot * dim(); }
  [[nodiscard]] Ptr<float> factor(Bytes start, U32 slot) const { return page.exponents(start, slot).as<float>(); }
};

// Across a warp, lane l has elements l, l + 32 and so on of a head.

Vals<float> load_index_head(KernelBuilder& k, const IndexProblem& p, const TensorRef& head) {
  Vals<float> values;
  for (int first = 0; first < p.dim(); first += kWarpSize) values.push_back((head + (k.lane() + first)).load());
  return values;
}

/// `staging` is the warp's own, with room for the head.
Vals<float> norm_and_turn(KernelBuilder& k, const IndexProblem& p, Vals<float> values, const std::string& norm,
                          U32 position, Ptr<float> staging) {
  const F32 mean = warp_sum(sum_of_squares(values)) / static_cast<float>(p.dim());
  const F32 scale = rsqrt(mean + k.scalar<float>(norm + "_eps"));
  for (int i = 0; i < std::ssize(values); ++i) {
    const U32 column = k.lane() + i * kWarpSize;
    values[i] = values[i] * scale * (k.constant<float>(norm) + column).load();
    (staging + column).store(values[i]);
  }
  k.sync_warp();
  for (int i = 0; i * kWarpSize < 2 * p.pairs; ++i) {
    const U32 column = min(k.lane() + i * kWarpSize, U32(2 * p.pairs - 1));
    const Bool is_first = p.adjacent ? column % 2 == 0 : column < p.pairs;
    const U32 partner = p.adjacent ? column ^ 1 : select(is_first, column + p.pairs, column - p.pairs);
    const F32 frequency = (k.constant<float>("frequencies") + (p.adjacent ? column / 2 : column % p.pairs)).load();
    const SinCos turn = sin_cos(convert<float>(position) * frequency);
    const F32 turned = fma(values[i], turn.cos, (staging + partner).load() * select(is_first, -turn.sin, turn.sin));
    values[i] = select(k.lane() + i * kWarpSize < 2 * p.pairs, turned * k.scalar<float>("magnitude"), values[i]);
  }
  k.sync_warp();
  return values;
}

/// A head as the cache holds it.
struct RoundedHead {
  explicit RoundedHead(const Vals<float>& values) {
    const Excess excess(largest_bits(values), KvPage::kHighestBinade, KvPage::kHighestBinade);
    factor = excess.factor();
    for (const F32& v : values) halves.push_back(bitcast<uint32_t>(pack_f16(v * excess.inverse(), 0.0F)));
  }

  Vals<uint32_t> halves;
  F32 factor;
};

/// A warp for each row. The last token of a block takes the others from this step where it can, and so waits for none.
Kernel store_index_keys(const IndexProblem& p, const Target& target) {
  KernelBuilder k("store_index_keys", target, {kThreads});
  k.release_next_kernel();
  const Ptr<float> staging = k.shared<float>(kWarps * p.dim()) + k.warp() * p.dim();
  const PagedCache cache(k, p.page);
  const U32 row = k.block_index() * kWarps + k.warp();
  k.when(row < k.scalar<uint32_t>("rows"), [&] {
    const U32 sequence = find_sequence(k, 0, [&](U32, U32 start) { return start <= row; });
    const U32 rows_before = row - min(row, (k.constant<uint32_t>("starts") + sequence).load());
    const U32 position = cache.position_of(row);
    const U32 page = cache.page_of(sequence, cache.checked(position));
    const Bytes start = cache.head(page, 0);
    const U32 slot = position % KvPage::kTokens;
    const auto given = [&](U32 back) { return load_index_head(k, p, TensorRef(k, "k", p.k).row(row - back)); };
    k.await_previous_kernel();

    const Vars<float> key = k.variables<float>(p.dim() / kWarpSize);
    const auto add = [&](const Vals<uint32_t>& halves, F32 factor) {
      const F32 share = factor / static_cast<float>(p.block_size);
      for (size_t i = 0; i < key.size(); ++i) key[i].set(fma(unpack_f16(halves[i], 0), share, *key[i]));
    };
    const auto add_given = [&](U32 back) {
      const RoundedHead head(given(back));
      add(head.halves, head.factor);
    };
    const auto add_cached = [&](U32 back) {
      Vals<uint32_t> halves;
      for (int i = 0; i < p.dim(); i += kWarpSize)
        halves.push_back((p.halves(start, slot - back) + (k.lane() + i)).load());
      add(halves, p.factor(start, slot - back).load());
    };
    const auto pool = [&] {
      k.loop(p.block_size, [&](U32 token) {
        const U32 back = p.block_size - 1 - token;
        k.when(back <= rows_before, [&] { add_given(back); }, [&] { add_cached(back); });
      });
      assign(key, norm_and_turn(k, p, read(key), "k_norm", position + 1 - p.block_size, staging));
    };
    k.when((position + 1) % p.block_size == 0, pool, [&] { assign(key, given(0)); });

    const RoundedHead result(read(key));
    k.when(cache.holds(page, position), [&] {
      for (int i = 0; i < std::ssize(key); ++i)
        (p.halves(start, slot) + (k.lane() + i * kWarpSize)).store(result.halves[i]);
      k.when(k.lane() == 0, [&] { p.factor(start, slot).store(result.factor); });
    });
  });
  k.await_previous_kernel();
  cache.report_faults();
  return k.finish();
}

/// The row of a block of the other two kernels, which go through the rows in slabs.
struct IndexRow {
  IndexRow(KernelBuilder& k, const IndexProblem& p, const PagedCache& cache)
      : row(k.scalar<uint32_t>("first_row") + k.block_index()),
        position(cache.checked(cache.position_of(row))),
        blocks((position + 1) / p.block_size),
        budget(k.scalar<uint32_t>("budget")),
        scores(k.global<uint32_t>("scores") + mul_wide(k.block_index(), k.scalar<uint32_t>("most_blocks"))) {}

  U32 row;
  U32 position;
  U32 blocks;
  U32 budget;
  Ptr<uint32_t> scores;  // none is negative, so their bits order as they do
};

Kernel score_blocks(const IndexProblem& p, const Target& target) {
  KernelBuilder k("score_blocks", target, {kThreads});
  k.release_next_kernel();
  const Ptr<float> queries = k.shared<float>(p.heads * p.dim());
  const PagedCache cache(k, p.page);
  const IndexRow own(k, p, cache);
  const U32 sequence = find_sequence(k, 0, [&](U32, U32 start) { return start <= own.row; });
  const U32 begin = k.block_index(1) * kKeysAtOnce;
  k.await_previous_kernel();

  k.when((own.blocks > own.budget) & (begin < own.blocks), [&] {
    k.loop(k.warp(), p.heads, kWarps, [&](U32 head) {
      const Ptr<float> to = queries + head * p.dim();
      const Vals<float> given = load_index_head(k, p, TensorRef(k, "q", p.q).row(own.row) + head * p.dim());
      const Vals<float> query = norm_and_turn(k, p, given, "q_norm", own.position, to);
      for (int i = 0; i < std::ssize(query); ++i) (to + (k.lane() + i * kWarpSize)).store(query[i]);
    });
    k.sync_block();

    k.loop(begin, own.blocks, k.block_count(1) * kKeysAtOnce, [&](U32 first) {
      const U32 block = first + k.thread_index() / kKeyLanes;
      const U32 last = (min(block, own.blocks - 1) + 1) * p.block_size - 1;
      const Bytes start = cache.head(cache.page_of(sequence, last), 0);
      const U32 column = k.lane() % kKeyLanes * 8;
      std::vector<Vals<uint32_t>> key;
      for (int d = 0; d < p.dim(); d += 8 * kKeyLanes) {
        key.push_back((p.halves(start, last % KvPage::kTokens) + column + d).as<uint32_t>().load(4));
      }
      const F32 factor = p.factor(start, last % KvPage::kTokens).load();
      const Var<float> score = k.variable<float>();
      k.loop(p.heads, [&](U32 head) {
        Vals<float> dots(2);
        for (int step = 0; step < std::ssize(key); ++step) {
          const Vals<float> query = (queries + (head * p.dim() + column) + step * 8 * kKeyLanes).load(8);
          for (int i = 0; i < 8; ++i) dots[i % 2] = fma(query[i], unpack_f16(key[step][i / 2], i % 2), dots[i % 2]);
        }
        score.add(max(warp_sum(sum(dots), {kKeyLanes}), 0.0F));
      });
      k.when((block < own.blocks) & (column == 0),
             [&] { (own.scores + block).store(bitcast<uint32_t>(abs(*score * factor))); });
    });
  });
  cache.report_faults();
  return k.finish();
}

/// Finds the lowest score that is kept. Each warp then goes through a stretch of the blocks twice: to count those above
/// it and at it, and to write them in order.
Kernel keep_best_blocks(const IndexProblem& p, const Target& target) {
  KernelBuilder k("keep_best_blocks", target, {kThreads});
  k.release_next_kernel();
  const Ptr<uint32_t> counts = k.shared<uint32_t>(2 * kWarps);
  const PagedCache cache(k, p.page);
  const IndexRow own(k, p, cache);
  const Ptr<uint32_t> chosen = k.global<uint32_t>("chosen") + mul_wide(own.row, k.scalar<uint32_t>("chosen_stride"));
  const auto keep_all = [&] { k.loop(k.thread_index(), own.budget, kThreads, [&](U32 i) { (chosen + i).store(i); }); };
  const auto keep_best = [&] {
    const U32 least = radix_select(k, own.budget, 4, [&](const KeyCounter& count) {
      k.loop(k.thread_index(), own.blocks, kThreads, [&](U32 block) { count((own.scores + block).load(), true); });
    });
    const U32 stretch = ceil_div(own.blocks, kThreads) * kWarpSize;
    const Vars<uint32_t> passed = k.variables<uint32_t>(2);  // blocks above the least score, and at it
    const auto sweep = [&](const std::function<void(U32 block, U32 above, U32 at)>& body) {
      k.loop(k.warp() * stretch, min((k.warp() + 1) * stretch, own.blocks), kWarpSize, [&](U32 first) {
        const U32 block = first + k.lane();
        const U32 score = (own.scores + min(block, own.blocks - 1)).load();
        const U32 above = ballot((block < own.blocks) & (score > least));
        const U32 at = ballot((block < own.blocks) & (score == least));
        body(block, above, at);
        passed[0].add(count_bits(above));
        passed[1].add(count_bits(at));
      });
    };
    sweep([](U32, U32, U32) {});
    k.when(k.lane() == 0, [&] { (counts + k.warp() * 2).store(read(passed)); });
    k.sync_block();

    const Vals<uint32_t> of_warp = (counts + k.lane() % kWarps * 2).load(2);
    const auto sum_before = [&](U32 warp, int kind) {
      return warp_sum(select(k.lane() < warp, of_warp[kind], U32(0)));
    };
    const U32 ties_kept = own.budget - sum_before(kWarps, 0);
    assign(passed, {sum_before(k.warp(), 0), sum_before(k.warp(), 1)});
    sweep([&](U32 block, U32 above, U32 at) {
      const U32 bit = U32(1) << k.lane();
      const U32 ties = *passed[1] + count_bits(at & (bit - 1));
      const U32 place = *passed[0] + count_bits(above & (bit - 1)) + min(ties, ties_kept);
      k.when(((above & bit) != 0) | (((at & bit) != 0) & (ties < ties_kept)), [&] { (chosen + place).store(block); });
    });
  };
  k.await_previous_kernel();
  k.when(own.blocks <= own.budget, keep_all, keep_best);
  cache.report_faults();
  return k.finish();
}

}  // namespace

void lower(const ChooseBlocks& op, Plan& plan) {
  const Batch& batch = op.batch;
  const IndexProblem problem{KvPage(op.cache.layout),
                             static_cast<int>(op.q.cols / op.k.cols),
                             static_cast<int>(op.blocks.size),
                             static_cast<int>(op.rotation.frequencies.cols),
                             op.rotation.adjacent,
                             op.q,
                             op.k};
  const int64_t rows = op.q.rows;
  const int64_t capacity = std::min(batch.page_table.cols * kPageTokens, kMostPositions);
  const int64_t most_blocks = capacity / op.blocks.size;
  Args args;
  args.tensor("q", op.q).tensor("k", op.k).tensor("chosen", op.blocks.chosen).integer("budget", op.blocks.chosen.cols);
  args.pointer("q_norm", op.q_norm.weight.data).real("q_norm_eps", op.q_norm.eps);
  args.pointer("k_norm", op.k_norm.weight.data).real("k_norm_eps", op.k_norm.eps);
  args.pointer("frequencies", op.rotation.frequencies.data).real("magnitude", op.rotation.magnitude);
  args.pointer("cache", op.cache.data).integer("pages", op.cache.pages).tensor("page_table", batch.page_table);
  args.integer("capacity", capacity).pointer("positions", batch.positions.data).integer("rows", rows);
  args.pointer("starts", batch.starts.data).integer("sequences", batch.page_table.rows);
  plan.launch(store_index_keys, problem, {ceil_div(rows, kWarps)}, args);

  constexpr int64_t kScoreBytes = 32 << 20;  // so that a slab's scores stay in L2
  const int64_t slab = std::clamp<int64_t>(kScoreBytes / (most_blocks * 4), 1, rows);
  args.pointer("scores", plan.scratch(slab * most_blocks * 4)).integer("most_blocks", most_blocks);
  for (int64_t first = 0; first < rows; first += slab) {
    const int64_t count = std::min(slab, rows - first);
    const int64_t splits =
        std::min(ceil_div(int64_t{8} * plan.target().sm_count, count), ceil_div(most_blocks, kKeysAtOnce));
    args.integer("first_row", first);
    if (most_blocks > op.blocks.chosen.cols) plan.launch(score_blocks, problem, {count, splits}, args);
    plan.launch(keep_best_blocks, problem, {count}, args);
  }
}

}  // namespace bitmill::gpu
