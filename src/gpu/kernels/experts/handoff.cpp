#include "gpu/kernels/experts/handoff.h"

#include <bit>
#include <cstddef>

#include "gpu/kernels/experts/pairs.h"
#include "gpu/kernels/matmul/epilogue.h"
#include "gpu/lang/host.h"

namespace bitmill::gpu {
namespace {

constexpr int kPostThreads = 512;
constexpr int kCollectThreads = 1024;  // few blocks, since their looks at the flag take turns on the link
constexpr int kRun = 4;                // columns that a thread posts at once

template <class T>
Ptr<T> in_mailbox(KernelBuilder& k, size_t offset) {
  return (k.global<uint8_t>("mailbox") + offset).as<T>();
}

struct PostProblem {
  TensorKind x;
  TensorKind norm;

  auto operator<=>(const PostProblem&) const = default;
};

// One block.
Kernel post_misses(const PostProblem& p, const Target& target) {
  KernelBuilder k("post_misses", target, {kPostThreads});
  const Ptr<uint32_t> words = k.global<uint32_t>("jobs");
  const auto post_row = [&](const TensorRef& from, Ptr<float> to) {
    k.loop(k.thread_index() * kRun, k.scalar<uint32_t>("width"), kPostThreads * kRun,
           [&](U32 column) { (to + column).store((from + column).load(kRun)); });
  };
  k.await_previous_kernel();
  const U32 jobs = words.load();
  k.when(jobs > 0, [&] {
    if (p.norm) post_row(TensorRef(k, "norm", p.norm), in_mailbox<float>(k, offsetof(Mailbox, gains)));
    k.loop(jobs, [&](U32 job) {
      const U32 row = (words + 2 + job).load() / k.scalar<uint32_t>("pairs_a_row");
      post_row(TensorRef(k, "x", p.x).row(row),
               in_mailbox<float>(k, offsetof(Mailbox, inputs)) + job * Mailbox::kMostCols);
    });
    k.when(k.thread_index() < jobs, [&] {
      const U32 expert = of_pair<uint32_t>(k, "ids", (words + 2 + k.thread_index()).load());
      (in_mailbox<uint32_t>(k, offsetof(Mailbox, experts)) + k.thread_index()).store(expert);
    });
    k.when(k.thread_index() == 0, [&] {
      in_mailbox<uint32_t>(k, offsetof(Mailbox, jobs)).store(jobs);
      in_mailbox<uint32_t>(k, offsetof(Mailbox, stack))
          .store({k.scalar<uint32_t>("stack_low"), k.scalar<uint32_t>("stack_high")});
      in_mailbox<uint32_t>(k, offsetof(Mailbox, has_norm)).store(U32(p.norm ? 1 : 0));
      in_mailbox<float>(k, offsetof(Mailbox, eps)).store(k.scalar<float>("eps"));
    });
    k.sync_block();
    k.when(k.thread_index() == 0, [&] {
      const U32 posts = (words + 1).load() + 1;
      (words + 1).store(posts);
      fence_with_host(k);  // which covers the other threads' stores too, since the barrier orders them before it
      in_mailbox<uint32_t>(k, offsetof(Mailbox, posted)).store(posts);
    });
  });
  return k.finish();
}

struct CollectProblem {
  Epilogue epilogue;
  bool mixes = false;

  auto operator<=>(const CollectProblem&) const = default;
};

// A thread for each output. The post had ended when the matmul began, so the answer is awaited while that runs.
Kernel collect_misses(const CollectProblem& p, const Target& target) {
  KernelBuilder k("collect_misses", target, {kCollectThreads});
  const Ptr<uint32_t> words = k.global<uint32_t>("jobs");
  const U32 output = k.block_index() * kCollectThreads + k.thread_index();
  const int per_tile = p.epilogue.outputs_a_tile();
  const U32 jobs = words.load();
  k.when((jobs > 0) & (k.thread_index() == 0), [&] {
    const U32 posts = (words + 1).load();
    const Ptr<uint32_t> done = in_mailbox<uint32_t>(k, offsetof(Mailbox, done));
    k.repeat([&] { return load_from_host(done, HostOrder::acquire) != posts; });
  });
  k.sync_block();
  k.await_previous_kernel();
  k.when(output < k.scalar<uint32_t>("outputs"), [&] {
    k.loop(jobs, [&](U32 job) {
      const U32 pair = (words + 2 + job).load();
      const Ptr<float> at = in_mailbox<float>(k, offsetof(Mailbox, sums)) +
                            (job * Mailbox::kMostRows + output / per_tile * kTileRows + output % per_tile);
      const F32 sum = load_from_host(at);
      const F32 up = p.epilogue.gated ? load_from_host(at + per_tile) : F32(0.0F);
      const F32 value = p.epilogue.apply(sum, up, p.epilogue.load_bias(k, output, of_pair<uint32_t>(k, "ids", pair)));
      const TensorRef y =
          TensorRef(k, "y", p.epilogue.y).row(p.mixes ? pair / k.scalar<uint32_t>("cols") : pair) + output;
      y.store(p.mixes ? fma(of_pair<float>(k, "mix", pair), value, y.load()) : value);
    });
  });
  return k.finish();
}

Args common_args(const Matmul& op, const Handoff& handoff) {
  Args args;
  args.pointer("mailbox", handoff.mailbox).pointer("jobs", handoff.jobs);
  args.tensor("ids", op.expert_ids).integer("cols", op.expert_ids.cols);
  return args;
}

}  // namespace

// The matmul still computes these pairs, with some other expert. That result must be one that can be replaced, or
// weighted by zero.
bool can_hand_off(const Matmul& op, const Segment& segment) {
  return !op.batch_invariant && op.y.dtype == DType::f32 && (op.expert_mix || !op.accumulate) &&
         op.x.cols % kRun == 0 && op.x.cols <= Mailbox::kMostCols &&
         segment.row_tiles() * kTileRows <= Mailbox::kMostRows;
}

void lower_post(const Matmul& op, const Handoff& handoff, const void* stack, Plan& plan) {
  const auto address = std::bit_cast<int64_t>(stack);
  Args args = common_args(op, handoff);
  args.tensor("x", op.x).tensor("norm", op.norm.weight).real("eps", op.norm.eps).integer("width", op.x.cols);
  args.integer("pairs_a_row", op.expert_ids.rows * op.expert_ids.cols / op.x.rows);
  args.integer("stack_low", address & UINT32_MAX).integer("stack_high", address >> 32);
  plan.launch(post_misses, PostProblem{op.x, op.norm.weight}, {}, std::move(args));
}

void lower_collect(const Matmul& op, const Segment& segment, const Handoff& handoff, Plan& plan) {
  Args args = common_args(op, handoff);
  args.tensor("y", op.y).tensor("mix", op.expert_mix).integer("outputs", op.y.cols);
  Epilogue::pass(op, args);
  plan.launch(collect_misses, CollectProblem{{op, segment.gated}, static_cast<bool>(op.expert_mix)},
              {ceil_div(op.y.cols, kCollectThreads)}, std::move(args));
}

}  // namespace bitmill::gpu
