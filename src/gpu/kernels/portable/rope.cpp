// Rotary embedding on its own. A thread turns one pair in a few heads of a row, which share its sine and cosine.
#include "base/sizes.h"
#include "gpu/kernels/common/math.h"
#include "gpu/kernels/common/tensor_ref.h"
#include "gpu/kernels/lower.h"
#include "ops/attention.h"

namespace bitmill::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kHeadsPerThread = 4;

struct RopeProblem {
  TensorKind x, y;
  int head_dim = 0;
  int pairs = 0;
  bool adjacent = false;

  auto operator<=>(const RopeProblem&) const = default;

  /// A thread for each pair, then one for each element that is only copied.
  [[nodiscard]] int threads_per_head() const { return head_dim - pairs; }
};

Kernel rope(const RopeProblem& p, const Target& target) {
  KernelBuilder k("rope", target, {.threads = kThreads});
  k.release_next_kernel();
  const U32 heads = k.scalar<uint32_t>("heads");
  const U32 blocks_per_row = k.scalar<uint32_t>("blocks_per_row");
  const U32 row = k.block_index() / blocks_per_row;
  const U32 index = k.block_index() % blocks_per_row * kThreads + k.thread_index();
  const U32 pair = index % p.threads_per_head();
  const U32 first_head = index / p.threads_per_head() * kHeadsPerThread;
  const Bool turns = 2 * p.pairs == p.head_dim ? Bool(true) : pair < p.pairs;
  const U32 first = select(turns, p.adjacent ? 2 * pair : pair, pair + p.pairs);
  const U32 second = select(turns, first + (p.adjacent ? 1 : p.pairs), first);

  const F32 position = convert<float>((k.constant<int32_t>("positions") + row).load());
  const SinCos turn = sin_cos(position * (k.constant<float>("frequencies") + select(turns, pair, U32(0))).load());
  const F32 cosine = turn.cos * k.scalar<float>("magnitude");
  const F32 sine = turn.sin * k.scalar<float>("magnitude");
  const TensorRef x = TensorRef(k, "x", p.x).row(row);
  const TensorRef y = TensorRef(k, "y", p.y).row(row);
  k.await_previous_kernel();

  k.when(first_head < heads, [&] {
    std::vector<Vals<float>> loaded(kHeadsPerThread);
    for (int i = 0; i < kHeadsPerThread; ++i) {
      const TensorRef head = x + min(first_head + i, heads - 1) * p.head_dim;
      loaded[i] = {(head + first).load(), (head + second).load()};
    }
    for (int i = 0; i < kHeadsPerThread; ++i) {
      k.when(first_head + i < heads, [&] {
        const TensorRef head = y + (first_head + i) * p.head_dim;
        const F32 a = loaded[i][0];
        const F32 b = loaded[i][1];
        (head + first).store(select(turns, fma(a, cosine, -b * sine), a));
        k.when(turns, [&] { (head + second).store(fma(b, cosine, a * sine)); });
      });
    }
  });
  return k.finish();
}

}  // namespace

void lower(const Rope& op, Plan& plan) {
  const RopeProblem problem{op.x, op.y, static_cast<int>(op.head_dim), static_cast<int>(op.rotation.frequencies.cols),
                            op.rotation.adjacent};
  const int64_t heads = op.x.cols / op.head_dim;
  const int64_t blocks_per_row = ceil_div(ceil_div(heads, kHeadsPerThread) * problem.threads_per_head(), kThreads);
  Args args;
  args.tensor("x", op.x).tensor("y", op.y).pointer("positions", op.positions.data);
  args.pointer("frequencies", op.rotation.frequencies.data).real("magnitude", op.rotation.magnitude);
  args.integer("heads", heads).integer("blocks_per_row", blocks_per_row);
  plan.launch(rope, problem, {op.x.rows * blocks_per_row}, args);
}

}  // namespace bitmill::gpu
