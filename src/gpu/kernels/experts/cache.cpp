#include "gpu/kernels/experts/cache.h"

#include "gpu/kernels/experts/pairs.h"
#include "gpu/lang/host.h"
#include "gpu/lang/warp.h"
#include "ops/matmul.h"

namespace bitmill::gpu {
namespace {

constexpr uint32_t kNoCopy = UINT32_MAX;

// A slot's key is its age above its number, so that the largest key is the slot to take. A match outranks any age.
constexpr int kSlotBits = 10;
constexpr uint32_t kMatch = UINT32_MAX >> kSlotBits;
static_assert(kMostCachedExperts <= 1 << kSlotBits);

constexpr int kListThreads = 128;
constexpr int kCopyThreads = 512;
constexpr int kLoadsInFlight = 4;  // for each thread: a read over the link takes microseconds

struct NoVariants {
  auto operator<=>(const NoVariants&) const = default;
};

struct LookupProblem {
  bool hands_off = false;
  bool mixes = false;

  auto operator<=>(const LookupProblem&) const = default;
};

void pass(Args& args, const SlotTable& table, const Tensor& ids, const std::byte* list) {
  args.integer("experts", table.experts).integer("slots", table.slots).pointer("list", list);
  args.pointer("held", table.held).pointer("ages", table.ages).pointer("counts", table.counts);
  args.tensor("ids", ids).integer("cols", ids.cols).integer("pairs", ids.rows * ids.cols);
}

// One warp. Lane l alone touches the slots l, l + 32, ...
Kernel look_up_experts(const LookupProblem& p, const Target& target) {
  KernelBuilder k("look_up_experts", target, {kWarpSize});
  const Ptr<uint32_t> wanted = k.shared<uint32_t>(kMostCachedExperts);
  const Ptr<uint32_t> held = k.shared<uint32_t>(kMostCachedExperts);
  const Ptr<uint32_t> ages = k.shared<uint32_t>(kMostCachedExperts);
  const U32 pairs = k.scalar<uint32_t>("pairs");
  const U32 slots = k.scalar<uint32_t>("slots");
  const auto for_own_slots = [&](const std::function<void(U32)>& body) { k.loop(k.lane(), slots, kWarpSize, body); };
  k.release_next_kernel();
  const F32 share = p.hands_off ? load_from_host(k.global<float>("share")) : F32(0.0F);
  k.await_previous_kernel();
  k.loop(k.lane(), pairs, kWarpSize, [&](U32 pair) { (wanted + pair).store(of_pair<uint32_t>(k, "ids", pair)); });
  k.sync_warp();

  // All that are wanted become the youngest first, so that no miss takes the slot of a later hit.
  const Var<uint32_t> own_hits = k.variable<uint32_t>();
  for_own_slots([&](U32 slot) {
    const U32 expert = (k.global<uint32_t>("held") + slot).load();
    const Var<uint32_t> age = k.variable<uint32_t>(min((k.global<uint32_t>("ages") + slot).load() + 1, kMatch - 1));
    k.loop(pairs, [&](U32 pair) {
      const Bool hit = (wanted + pair).load() == expert;
      age.set(select(hit, U32(0), *age));
      own_hits.add(select(hit, U32(1), U32(0)));
    });
    (held + slot).store(expert);
    (ages + slot).store(*age);
  });

  const U32 absent = pairs - warp_sum(*own_hits);
  const U32 most_jobs = min(max(absent, 1) - 1, Mailbox::kMostJobs);
  const U32 jobs = p.hands_off ? min(convert<uint32_t>(convert<float>(absent) * share), most_jobs) : U32(0);

  const Var<uint32_t> misses = k.variable<uint32_t>();
  k.loop(pairs, [&](U32 pair) {
    const U32 id = (wanted + pair).load();
    const Var<uint32_t> own_best = k.variable<uint32_t>();
    for_own_slots([&](U32 slot) {
      const U32 rank = select((held + slot).load() == id, U32(kMatch), (ages + slot).load());
      own_best.set(max(*own_best, rank << kSlotBits | slot));
    });
    const U32 best = warp_max(*own_best);
    const U32 slot = best % (1 << kSlotBits);
    const Bool exists = id < k.scalar<uint32_t>("experts");
    const Bool missed = exists & ((best >> kSlotBits) != kMatch);
    const U32 job = *misses;
    const Bool is_job = missed & (job < jobs);
    const Bool pulled = missed & !is_job;
    misses.add(select(missed, U32(1), U32(0)));
    k.when(k.lane() == slot % kWarpSize, [&] {
      (k.global<uint32_t>("slot_ids") + pair).store(select(is_job, U32(0), select(exists, slot, slots)));
      if (p.mixes)
        (k.global<float>("slot_mix") + pair).store(select(is_job, F32(0.0F), of_pair<float>(k, "mix", pair)));
      if (p.hands_off) k.when(is_job, [&] { (k.global<uint32_t>("jobs") + 2 + job).store(pair); });
      (k.global<uint32_t>("list") + 2 * pair).store({select(pulled, id, U32(kNoCopy)), slot});
      k.when(pulled, [&] {
        (held + slot).store(id);
        (ages + slot).store(U32(0));
      });
    });
  });

  for_own_slots([&](U32 slot) {
    (k.global<uint32_t>("held") + slot).store((held + slot).load());
    (k.global<uint32_t>("ages") + slot).store((ages + slot).load());
  });
  const U32 count = select(k.lane() == 0, pairs - *misses, select(k.lane() == 1, *misses, min(*misses, jobs)));
  k.when(k.lane() < 3, [&] { (k.global<uint32_t>("counts") + k.lane()).atomic_add(count); });
  if (p.hands_off) k.when(k.lane() == 0, [&] { k.global<uint32_t>("jobs").store(min(*misses, jobs)); });
  return k.finish();
}

// A thread for each expert.
Kernel list_experts(const NoVariants& /*problem*/, const Target& target) {
  KernelBuilder k("list_experts", target, {kListThreads});
  const U32 expert = k.block_index() * kListThreads + k.thread_index();
  const U32 experts = k.scalar<uint32_t>("experts");
  const U32 pairs = k.scalar<uint32_t>("pairs");
  k.await_previous_kernel();
  k.when(expert < experts, [&] {
    const Var<bool> needed = k.variable<bool>(pairs == 0);
    k.loop(pairs, [&](U32 pair) { needed.set(*needed | (of_pair<uint32_t>(k, "ids", pair) == expert)); });
    const Var<uint32_t> source = k.variable<uint32_t>(expert);
    k.loop(k.scalar<uint32_t>("slots"), [&](U32 slot) {
      source.set(select((k.global<uint32_t>("held") + slot).load() == expert, experts + slot, *source));
    });
    (k.global<uint32_t>("list") + 2 * expert).store({select(*needed, *source, U32(kNoCopy)), expert});
    k.when(*needed, [&] { (k.global<uint32_t>("counts") + select(*source < experts, U32(1), U32(0))).atomic_add(1); });
  });
  return k.finish();
}

// The whole grid takes each copy together, `words` at a time for each thread.
Kernel copy_experts(const int& words, const Target& target) {
  KernelBuilder k("copy_experts", target, {kCopyThreads, 2});
  const U32 experts = k.scalar<uint32_t>("experts");
  const U32 vectors = k.scalar<uint32_t>("vectors");
  const U32 threads = k.block_count() * kCopyThreads;
  k.await_previous_kernel();
  k.loop(k.scalar<uint32_t>("copies"), [&](U32 index) {
    const Vals<uint32_t> entry = (k.global<uint32_t>("list") + 2 * index).load(2);
    const Ptr<uint32_t> to = k.global<uint32_t>("to") + mul_wide(entry[1], vectors * words);
    const auto copy_from = [&](const char* name, U32 place) {
      const Ptr<uint32_t> from = k.global<uint32_t>(name) + mul_wide(place, vectors * words);
      k.loop(k.block_index() * kCopyThreads + k.thread_index(), vectors, threads * kLoadsInFlight, [&](U32 first) {
        std::vector<Vals<uint32_t>> loaded;
        for (int i = 0; i < kLoadsInFlight; ++i) {
          const U32 at = first + threads * i;
          loaded.push_back(k.values_if<uint32_t>(at < vectors, words, [&] { return (from + at * words).load(words); }));
        }
        for (int i = 0; i < kLoadsInFlight; ++i) {
          const U32 at = first + threads * i;
          k.when(at < vectors, [&] { (to + at * words).store(loaded[i]); });
        }
      });
    };
    k.when(entry[0] < experts, [&] { copy_from("on_host", entry[0]); });
    k.when((entry[0] >= experts) & (entry[0] != kNoCopy), [&] { copy_from("in_slots", entry[0] - experts); });
  });
  return k.finish();
}

}  // namespace

CopyList lower_lookup(const SlotTable& table, const Matmul& op, const Tensor& slot_ids, const Handoff& handoff,
                      std::byte* list, Plan& plan) {
  Args args;
  pass(args, table, op.expert_ids, list);
  args.pointer("slot_ids", slot_ids.data).pointer("jobs", handoff.jobs).pointer("share", handoff.share);
  args.tensor("mix", op.expert_mix).pointer("slot_mix", handoff.mix.data);
  plan.launch(look_up_experts, LookupProblem{static_cast<bool>(handoff), static_cast<bool>(handoff.mix)}, {},
              std::move(args));
  return {list, slot_ids.rows * slot_ids.cols};
}

CopyList lower_list_stack(const SlotTable& table, const Tensor& ids, std::byte* list, Plan& plan) {
  Args args;
  pass(args, table, ids, list);
  plan.launch(list_experts, NoVariants{}, {ceil_div(table.experts, kListThreads)}, std::move(args));
  return {list, table.experts};
}

void lower_copies(const SlotTable& table, const CopyList& list, const ExpertArray& array, std::byte* to, int64_t blocks,
                  Plan& plan) {
  const int words = array.bytes % 16 == 0 ? 4 : 1;
  const int64_t vectors = array.bytes / 4 / words;
  Args args;
  args.integer("experts", table.experts).pointer("list", list.words).integer("copies", list.count);
  args.pointer("on_host", array.on_host).pointer("in_slots", array.in_slots).pointer("to", to);
  args.integer("vectors", vectors);
  plan.launch(copy_experts, words, {std::min(blocks, ceil_div(vectors, kCopyThreads))}, std::move(args));
}

}  // namespace bitmill::gpu
