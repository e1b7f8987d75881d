// A product with a matrix for each head. For a few tokens each row streams its own; more take the way of experts.
#include <algorithm>

#include "gpu/kernels/lower.h"
#include "gpu/kernels/matmul/streaming.h"
#include "gpu/lang/builder.h"
#include "ops/head_matmul.h"

namespace bitmill::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kMostTokens = 8;  // that stream; beyond the first, the weights come from L2

Kernel number_heads(const int& heads, const Target& target) {
  KernelBuilder k("number_heads", target, {kThreads});
  k.release_next_kernel();
  k.await_previous_kernel();
  const U32 row = k.block_index() * kThreads + k.thread_index();
  k.when(row < k.scalar<uint32_t>("rows"), [&] { (k.global<uint32_t>("ids") + row).store(row % heads); });
  return k.finish();
}

}  // namespace

void lower(const HeadMatmul& op, Plan& plan) {
  const Segment& segment = segments_of(op.w)[0];
  const Matmul rows{.x = op.x, .w = op.w, .y = op.y, .batch_invariant = op.batch_invariant};
  const bool is_few = !op.batch_invariant && op.x.rows <= std::min<int64_t>(kMostTokens * segment.experts, UINT16_MAX);
  if (is_few && segment.tiles && lower_streaming(rows, {&segment, 1}, plan)) return;

  const Tensor ids = plan.scratch_tensor(DType::i32, op.x.rows, 1);
  plan.launch(number_heads, static_cast<int>(segment.experts), {ceil_div(ids.rows, kThreads)},
              Args().pointer("ids", ids.data).integer("rows", ids.rows));
  Matmul sorted = rows;
  sorted.expert_ids = ids;
  lower(sorted, plan);
}

}  // namespace bitmill::gpu
