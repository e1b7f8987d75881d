// Norm, rotation and the store into the cache, for steps with more than one row a sequence. A warp takes one KV head of
// one row, with its group of query heads, so that they share the sines and cosines.
#include "base/sizes.h"
#include "gpu/kernels/attention/packed_head.h"
#include "gpu/kernels/attention/paged_cache.h"

namespace bitmill::gpu {
namespace {

constexpr int kWarps = 4;

struct Task {
  U32 row;
  U32 kv_head;
  U32 position;
};

void store_keys_and_values(KernelBuilder& k, const AttentionInputs& in, const PagedCache& cache, const Task& task) {
  const KvPage& layout = in.page;
  const U32 sequence = find_sequence(k, 0, [&](U32, U32 start) { return start <= task.row; });
  const U32 page = cache.page_of(sequence, cache.checked(task.position));
  const HeadTransform transform = HeadTransform::for_keys(k, in, task.row);
  k.await_previous_kernel();

  const HeadLanes lanes(k, layout.head_dim);
  const U32 column = task.kv_head * layout.head_dim;
  const CacheRow key(k, layout, transform.read(TensorRef(k, "k", in.k).row(task.row) + column));
  const CacheRow value(k, layout, (TensorRef(k, "v", in.v).row(task.row) + column + lanes.column).load(lanes.run));
  const Bytes head = cache.head(page, task.kv_head);
  const U32 slot = task.position % KvPage::kTokens;
  k.when(cache.holds(page, task.position), [&] {
    key.store(head, KvPage::keys, slot);
    value.store(head, KvPage::values, slot);
  });
}

void store_queries(KernelBuilder& k, const AttentionInputs& in, const Task& task) {
  const int dim = in.page.head_dim;
  const HeadTransform transform = HeadTransform::for_queries(k, in, task.row);
  k.await_previous_kernel();

  const TensorRef from = TensorRef(k, "q", in.q).row(task.row) + task.kv_head * (in.group * dim);
  const U32 index = task.kv_head * k.scalar<uint32_t>("rows") + task.row;
  const RowTile to =
      PackedQuery::rows(k.global<uint8_t>("queries") + mul_wide(index, in.group * PackedQuery::pitch(dim)), dim);
  const int at_once = std::clamp(512 / dim, 1, std::min(4, in.group));  // for more loads in flight
  k.loop(0, in.group, at_once, [&](U32 first) {
    std::vector<PackedQuery> heads;
    heads.reserve(at_once);
    for (int i = 0; i < at_once; ++i) {
      heads.emplace_back(k, dim, transform.read(from + min(first + i, U32(in.group - 1)) * dim));
    }
    for (int i = 0; i < at_once; ++i) {
      k.when(first + i < in.group, [&] { heads[i].store(to, first + i); });
    }
  });
}

Kernel attention_inputs(const AttentionInputs& in, const Target& target) {
  KernelBuilder k("attention_inputs", target, {.threads = kWarps * kWarpSize});
  k.release_next_kernel();
  const PagedCache cache(k, in.page);
  const U32 index = k.block_index() * kWarps + k.warp();
  const U32 row = index / in.page.heads;
  k.when(row < k.scalar<uint32_t>("rows"), [&] {
    const Task task{row, index % in.page.heads, cache.position_of(row)};
    if (in.k) store_keys_and_values(k, in, cache, task);
    if (in.q) store_queries(k, in, task);
  });
  k.await_previous_kernel();
  cache.report_faults();
  return k.finish();
}

}  // namespace

void launch_attention_inputs(const AttentionInputs& problem, int64_t rows, Args& args, Plan& plan) {
  const KvPage& page = problem.page;
  if (problem.q)
    args.pointer("queries", plan.scratch(rows * page.heads * problem.group * PackedQuery::pitch(page.head_dim)));
  if (page.latent > 0) return launch_latent_inputs(problem, rows, args, plan);
  plan.launch(attention_inputs, problem, {ceil_div(rows * page.heads, kWarps)}, args);
}

}  // namespace bitmill::gpu
