// Sorting (token, slot) pairs by expert, and summing each token's results afterwards.
#include "gpu/kernels/common/chain.h"
#include "gpu/kernels/common/math.h"
#include "gpu/kernels/common/tensor_ref.h"
#include "gpu/kernels/matmul/packed.h"

namespace bitmill::gpu {
namespace {

struct SortProblem {
  int experts;
  int slots;
  int block_tokens;
  int threads;
  bool in_chain;

  auto operator<=>(const SortProblem&) const = default;
};

U32 inclusive_warp_scan(KernelBuilder& k, U32 value) {
  for (int step = 1; step < kWarpSize; step *= 2) {
    value = value + select(k.lane() >= step, shuffle(value, (k.lane() - step) % kWarpSize), U32(0));
  }
  return value;
}

// A counting sort in one block. Atomics make the order within an expert vary, which changes no pair's result.
void sort_in_block(KernelBuilder& k, const SortProblem& p) {
  const int padded = round_up(p.experts, kWarpSize);
  const Ptr<uint32_t> counts = k.shared<uint32_t>(padded);
  const Ptr<uint32_t> next_place = k.shared<uint32_t>(padded);
  k.loop(k.thread_index(), padded, p.threads, [&](U32 expert) { (counts + expert).store(0); });
  k.sync_block();
  k.await_previous_kernel();

  const auto for_each_pair = [&](const std::function<void(U32 pair, U32 id)>& body) {
    k.loop(k.thread_index(), k.scalar<uint32_t>("pair_count"), p.threads, [&](U32 pair) {
      const U64 row = mul_wide(pair / p.slots, k.scalar<uint32_t>("ids_stride"));
      body(pair, (k.global<uint32_t>("ids") + row + pair % p.slots).load());
    });
  };
  for_each_pair([&](U32, U32 id) { k.when(id < p.experts, [&] { (counts + id).atomic_add(1); }); });
  k.sync_block();

  k.when(k.warp() == 0, [&] {
    const Var<uint32_t> total = k.variable<uint32_t>();
    k.loop(k.lane(), padded, kWarpSize, [&](U32 expert) {
      const U32 count = (counts + expert).load();
      const U32 blocks = ceil_div(count, p.block_tokens);
      const U32 end = *total + inclusive_warp_scan(k, blocks);
      total.set(shuffle(end, kWarpSize - 1));
      (next_place + expert).store((end - blocks) * p.block_tokens);
      k.loop(blocks, [&](U32 i) {
        (k.global<uint32_t>("blocks") + (end - blocks + i) * 2)
            .store({expert, min(count - i * p.block_tokens, p.block_tokens)});
      });
    });
    k.when(k.lane() == 0, [&] { k.global<uint32_t>("block_count").store(*total); });
  });
  k.sync_block();

  for_each_pair([&](U32 pair, U32 id) {
    const Ptr<uint32_t> own_place = k.global<uint32_t>("places") + pair;
    k.when(
        id < p.experts,
        [&] {
          const U32 place = (next_place + id).atomic_add(1);
          (k.global<uint32_t>("pairs") + place).store(pair);
          own_place.store(place);
        },
        [&] {
          own_place.store(~0U);
          report_fault(k);
        });
  });
}

Kernel sort_pairs(const SortProblem& p, const Target& target) {
  KernelBuilder k("sort_pairs", target, {p.threads, kChainBlocksPerSm});
  k.release_next_kernel();
  k.when(k.block_index() == 0, [&] { sort_in_block(k, p); }, [&] { k.await_previous_kernel(); });
  if (p.in_chain) claim_half_of_sm(k);
  return k.finish();
}

struct CombineProblem {
  int cols;
  int slots;
  TensorKind results;
  TensorKind y;
  bool accumulate;
  bool in_chain;

  auto operator<=>(const CombineProblem&) const = default;
  static constexpr int kThreads = 256;
  static constexpr int kRun = 4;
  [[nodiscard]] int blocks_a_row() const { return ceil_div(cols, kThreads * kRun); }
};

void combine_run(KernelBuilder& k, const CombineProblem& p, U32 token, U32 column) {
  constexpr int kRun = CombineProblem::kRun;
  const TensorRef y = TensorRef(k, "y", p.y).row(token);
  const Ptr<float> mix = k.global<float>("mix") + mul_wide(token, k.scalar<uint32_t>("mix_stride"));
  Vals<float> sums = p.accumulate ? y.load_within(column, kRun, p.cols) : Vals<float>(kRun);
  const Ptr<uint32_t> ids = k.global<uint32_t>("ids") + mul_wide(token, k.scalar<uint32_t>("ids_stride"));
  Vals<bool> exists;
  for (int slot = 0; slot < p.slots; ++slot) exists.push_back((ids + slot).load() < k.scalar<uint32_t>("experts"));
  std::vector<Vals<float>> results;  // all loads are in flight before the first sum
  for (int slot = 0; slot < p.slots; ++slot) {
    const TensorRef result = TensorRef(k, "results", p.results).row(token * p.slots + slot);
    results.push_back(k.values_if<float>(exists[slot], kRun, [&] { return result.load_within(column, kRun, p.cols); }));
  }
  for (int slot = 0; slot < p.slots; ++slot) {
    const F32 weight = (mix + slot).load();
    for (int i = 0; i < kRun; ++i) sums[i] = fma(results[slot][i], weight, sums[i]);
  }
  y.store_within(column, sums, p.cols);
}

Kernel combine(const CombineProblem& p, const Target& target) {
  KernelBuilder k("combine", target, {CombineProblem::kThreads, kChainBlocksPerSm});
  k.release_next_kernel();
  k.await_previous_kernel();
  const U32 token = k.block_index() / p.blocks_a_row();
  const U32 run = k.block_index() % p.blocks_a_row() * k.threads() + k.thread_index();
  k.when(token < k.scalar<uint32_t>("tokens"), [&] { combine_run(k, p, token, run * CombineProblem::kRun); });
  if (p.in_chain) claim_half_of_sm(k);
  return k.finish();
}

}  // namespace

ExpertGroups lower_sort(const Tensor& ids, int64_t experts, int block_tokens, bool in_chain, Plan& plan) {
  const int64_t pairs = ids.rows * ids.cols;
  const auto* earlier = plan.handed_over<ExpertGroups>();
  if (earlier != nullptr && earlier->block_tokens == block_tokens) return *earlier;
  ExpertGroups groups{.most_blocks = std::min(pairs, pairs / block_tokens + experts), .block_tokens = block_tokens};
  groups.block_count = plan.scratch(4);
  groups.blocks = plan.scratch(groups.most_blocks * 8);
  groups.pairs = plan.scratch(groups.most_blocks * block_tokens * 4);
  groups.places = plan.scratch(pairs * 4);
  Args args;
  args.tensor("ids", ids).integer("pair_count", pairs).pointer("block_count", groups.block_count);
  args.pointer("blocks", groups.blocks).pointer("pairs", groups.pairs).pointer("places", groups.places);
  const SortProblem p{static_cast<int>(experts), static_cast<int>(ids.cols), block_tokens, pairs <= 512 ? 256 : 1024,
                      in_chain};
  plan.launch(sort_pairs, p, {in_chain ? plan.target().sm_count : 1}, std::move(args));
  // Gate and up, and then down, go by the same ids.
  const Matmul* next = plan.next_matmul();
  if (next != nullptr && same_view(next->expert_ids, ids) && next->w.weights->shape().experts == experts) {
    ExpertGroups kept = groups;
    kept.reused = true;
    plan.hand_over(kept, groups.block_count, groups.places + pairs * 4 - groups.block_count);
  }
  return groups;
}

void lower_combine(const Tensor& results, const Packed& packed, const Matmul& op, Plan& plan) {
  const CombineProblem p{
      static_cast<int>(op.y.cols), static_cast<int>(op.expert_mix.cols), results, op.y, op.accumulate, packed.in_chain};
  const int64_t blocks = op.y.rows * p.blocks_a_row();
  Args args;
  args.tensor("results", results).tensor("mix", op.expert_mix).tensor("ids", op.expert_ids).tensor("y", op.y);
  args.integer("tokens", op.y.rows).integer("experts", op.w.weights->shape().experts);
  plan.launch(combine, p, {p.in_chain ? round_up(blocks, plan.target().sm_count) : blocks}, std::move(args));
}

}  // namespace bitmill::gpu
