#include "gpu/kernels/matmul/expert_groups.h"

#include "gpu/kernels/common/chain.h"
#include "gpu/kernels/common/math.h"
#include "ops/matmul.h"

namespace bitmill::gpu {
namespace {

constexpr int kSortThreads = 1024;
constexpr int kIdsAtOnce = 4;  // that a thread has in flight

U32 load_id(KernelBuilder& k, const SortProblem& p, U32 pair) {
  const U64 row = mul_wide(pair / p.slots, k.scalar<uint32_t>("ids_stride"));
  return (k.global<uint32_t>("ids") + row + pair % p.slots).load();
}

void for_each_pair(KernelBuilder& k, const SortProblem& p, const std::function<void(U32 pair, U32 id)>& body) {
  const U32 count = k.scalar<uint32_t>("pair_count");
  k.loop(k.thread_index(), count, kIdsAtOnce * k.threads(), [&](U32 first) {
    Vals<uint32_t> ids;
    for (int i = 0; i < kIdsAtOnce; ++i) ids.push_back(load_id(k, p, min(first + i * k.threads(), count - 1)));
    for (int i = 0; i < kIdsAtOnce; ++i) {
      const U32 pair = first + i * k.threads();
      k.when(pair < count, [&] { body(pair, ids[i]); });
    }
  });
}

Ptr<uint32_t> zeroed_counts(KernelBuilder& k, const SortProblem& p) {
  const int padded = round_up(p.experts, kWarpSize);
  const Ptr<uint32_t> counts = k.shared<uint32_t>(padded);
  k.loop(k.thread_index(), padded, k.threads(), [&](U32 expert) { (counts + expert).store(0); });
  k.sync_block();
  return counts;
}

void store_block(KernelBuilder& k, U32 block, U32 expert, U32 tokens, U32 first_place) {
  (k.global<uint32_t>("blocks") + block * kBlockWords).store({expert, tokens, first_place, 0});
}

/// By one warp.
void store_empty_blocks(KernelBuilder& k, U32 first) {
  k.loop(first + k.lane(), k.scalar<uint32_t>("most_blocks") + 1, kWarpSize,
         [&](U32 block) { store_block(k, block, 0, 0, 0); });
}

/// `place` is as in `ExpertGroups::places`.
void store_place(KernelBuilder& k, U32 pair, U32 place) {
  (k.global<uint32_t>("places") + pair).store(place);
  k.when(
      place != kNoPlace, [&] { (k.global<uint32_t>("pairs") + place % (1U << kHalvingsBit)).store(pair); },
      [&] { report_fault(k); });
}

U32 inclusive_warp_scan(KernelBuilder& k, U32 value) {
  for (int step = 1; step < kWarpSize; step *= 2) {
    value = value + select(k.lane() >= step, shuffle(value, (k.lane() - step) % kWarpSize), U32(0));
  }
  return value;
}

/// How an expert's pairs fill blocks: some of the full width, and then perhaps a narrow one.
struct Filling {
  U32 count;
  U32 wide;
  U32 halvings = 0;  // of the narrow one, or 0 if there is none

  Filling(const SortProblem& p, U32 pairs)
      : count(pairs), wide((pairs + (p.block_tokens - 1 - pairs_below(p.block_tokens, 0))) / p.block_tokens) {
    const U32 rest = pairs - min(pairs, wide * p.block_tokens);
    for (int h = most_halvings(p.block_tokens); h > 0; --h)
      halvings = select(rest > pairs_below(p.block_tokens, h), U32(h), halvings);
  }

  [[nodiscard]] U32 blocks(int with_halvings) const {
    return with_halvings == 0 ? wide : select(halvings == with_halvings, U32(1), U32(0));
  }
};

/// A pair among its expert's blocks of one width.
struct Seat {
  U32 halvings;
  U32 offset;  // from the first place of those

  Seat(const SortProblem& p, const Filling& filling, U32 rank)
      : halvings(select(rank / p.block_tokens < filling.wide, U32(0), filling.halvings)),
        offset(select(halvings == 0, rank, rank % p.block_tokens)) {}

  [[nodiscard]] U32 place(U32 first_place) const { return (first_place + offset) | halvings << kHalvingsBit; }
};

// A counting sort. Atomics make the order within an expert vary, which changes no pair's result.
Kernel sort_pairs(const SortProblem& p, const Target& target) {
  KernelBuilder k("sort_pairs", target, {kSortThreads});
  k.release_next_kernel();
  const int padded = round_up(p.experts, kWarpSize);
  const Ptr<uint32_t> counts = zeroed_counts(k, p);
  const Ptr<uint32_t> ranks = zeroed_counts(k, p);
  const Ptr<uint32_t> first_places =
      k.shared<uint32_t>(2 * padded);  // [expert]: of its wide blocks, and the narrow one
  k.await_previous_kernel();

  // Count.
  for_each_pair(k, p, [&](U32, U32 id) { k.when(id < p.experts, [&] { (counts + id).atomic_add(1); }); });
  k.sync_block();

  // Give each expert its blocks.
  k.when(k.warp() == 0, [&] {
    const Var<uint32_t> total = k.variable<uint32_t>();
    U32 places_before = 0;  // those of the wider blocks
    for (int halvings = 0; halvings <= most_halvings(p.block_tokens); ++halvings) {
      const int width = p.block_tokens >> halvings;
      const U32 blocks_before = *total;
      const auto first_place = [&](U32 block) { return places_before + (block - blocks_before) * width; };
      k.loop(k.lane(), padded, kWarpSize, [&](U32 expert) {
        const Filling filling(p, (counts + expert).load());
        const U32 blocks = filling.blocks(halvings);
        const U32 first = *total + inclusive_warp_scan(k, blocks) - blocks;
        total.set(shuffle(first + blocks, kWarpSize - 1));
        k.when(blocks > 0, [&] { (first_places + (2 * expert + std::min(halvings, 1))).store(first_place(first)); });
        k.loop(blocks, [&](U32 i) {
          const U32 left = filling.count - (halvings == 0 ? i : filling.wide) * p.block_tokens;
          store_block(k, first + i, expert, min(left, p.block_tokens), first_place(first + i));
        });
      });
      places_before = first_place(*total);
    }
    store_empty_blocks(k, *total);
  });
  k.sync_block();

  // Place.
  for_each_pair(k, p, [&](U32 pair, U32 id) {
    const auto take = [&] {
      const Seat seat(p, Filling(p, (counts + id).load()), (ranks + id).atomic_add(1));
      return Vals<uint32_t>{seat.place((first_places + (2 * id + min(seat.halvings, 1))).load())};
    };
    store_place(k, pair, k.values_if<uint32_t>(id < p.experts, 1, take, kNoPlace)[0]);
  });
  return k.finish();
}

}  // namespace

ExpertGroups::ExpertGroups(const Tensor& its_ids, int64_t experts, int block_tokens, Plan& plan)
    : sort{static_cast<int>(experts), static_cast<int>(its_ids.cols), block_tokens}, ids(its_ids) {
  const int64_t count = ids.rows * ids.cols;
  most_blocks = std::min(count, count / block_tokens + experts);
  // A block's empty places are fewer than half of the full width and, unless it is of the least width, than its pairs.
  const int64_t used = std::min(count, experts);
  const int least_width = block_tokens >> most_halvings(block_tokens);
  most_places = count + std::min(used * std::max(block_tokens / 2, least_width), count + used * least_width);
  const int64_t block_bytes = 4 * kBlockWords * (most_blocks + 1);
  const int64_t pair_bytes = 4 * most_places;
  blocks = plan.scratch(block_bytes + pair_bytes + 4 * count);
  pairs = blocks + block_bytes;
  places = pairs + pair_bytes;
}

void ExpertGroups::pass(Args& args) const {
  args.tensor("ids", ids).integer("pair_count", ids.rows * ids.cols).integer("most_blocks", most_blocks);
  args.pointer("blocks", blocks).pointer("pairs", pairs).pointer("places", places);
}

void ExpertGroups::offer_to_next_op(Plan& plan) const {
  const Matmul* next = plan.next_matmul();
  if (next == nullptr || !same_view(next->expert_ids, ids) || next->w.weights->shape().experts != sort.experts) return;
  ExpertGroups kept = *this;
  kept.reused = true;
  plan.hand_over(kept, blocks, places + 4 * ids.rows * ids.cols - blocks);
}

void lower_sort(const ExpertGroups& groups, Plan& plan) {
  Args args;
  groups.pass(args);
  plan.launch(sort_pairs, groups.sort, {1}, std::move(args));
}

PairPlacer::PairPlacer(KernelBuilder& k, const SortProblem& p) : k_(&k), p_(p), counts_(zeroed_counts(k, p)) {}

std::pair<U32, U32> PairPlacer::before(U32 expert, U32 halvings) const {
  U32 blocks = 0;
  U32 places = 0;
  for (int first = 0; first < p_.experts; first += kWarpSize) {
    const Filling other(p_, (counts_ + k_->lane() + first).load() & kMostPairs);
    const U32 end = halvings + select(k_->lane() + first < expert, U32(1), U32(0));  // of the halvings that come first
    const U32 wide = select(end > 0, other.wide, U32(0));
    const U32 narrow = select((other.halvings > 0) & (other.halvings < end), U32(1), U32(0));
    blocks = blocks + wide + narrow;
    places = places + wide * p_.block_tokens + narrow * (U32(p_.block_tokens) >> other.halvings);
  }
  return {warp_sum(blocks), warp_sum(places)};
}

void PairPlacer::place(U32 first, int count, Ptr<uint32_t> own) const {
  KernelBuilder& k = *k_;
  const U32 own_id = load_id(k, p_, first + min(k.lane(), count - 1));
  for_each_pair(k, p_, [&](U32 pair, U32 id) {
    k.when(id < p_.experts, [&] { (counts_ + id).atomic_add(select(pair < first, U32(0x10001), U32(1))); });
  });
  k.sync_block();

  k.loop(k.warp(), count, k.warps(), [&](U32 i) {
    const U32 id = shuffle(own_id, i);
    const U32 counts = (counts_ + min(id, p_.experts - 1)).load();
    const U32 rank = (counts >> 16) + count_bits(ballot((own_id == id) & (k.lane() < i)));
    const Filling filling(p_, counts & kMostPairs);
    const Seat seat(p_, filling, rank);
    const std::pair<U32, U32> start = before(id, seat.halvings);
    const U32 place = select(id < p_.experts, seat.place(start.second), U32(kNoPlace));
    k.when(k.lane() == 0, [&] {
      (own + i).store(place);
      store_place(k, first + i, place);
      k.when((id < p_.experts) & (rank % p_.block_tokens == 0), [&] {
        store_block(k, start.first + seat.offset / p_.block_tokens, id, min(filling.count - rank, p_.block_tokens),
                    start.second + seat.offset);
      });
    });
  });
  k.when((first == 0) & (k.warp() == k.warps() - 1),
         [&] { store_empty_blocks(k, before(p_.experts, most_halvings(p_.block_tokens)).first); });
}

}  // namespace bitmill::gpu
