// The ops that go along the columns of a matmul's input. A thread has one column, of one pair or of one expert.
#include "ops/columns.h"

#include <algorithm>

#include "base/sizes.h"
#include "gpu/kernels/common/math.h"
#include "gpu/kernels/common/tensor_ref.h"
#include "gpu/kernels/lower.h"

namespace bitmill::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kMostBlocksAcross = 1024;

struct ColumnsProblem {
  bool has_experts = false;

  auto operator<=>(const ColumnsProblem&) const = default;
};

Args pair_arguments(const Tensor& x, const Tensor& expert_ids, int64_t experts) {
  const InputPairs pairs(x, expert_ids);
  Args args;
  args.tensor("x", x).tensor("ids", expert_ids).integer("experts", experts).integer("cols", x.cols);
  return args.integer("pairs", pairs.count).integer("slots", pairs.slots).integer("per_row", pairs.per_row);
}

/// Element `column` of a row of a tensor of 32-bit numbers.
template <class T>
Ptr<T> element(KernelBuilder& k, const std::string& name, U32 row, U32 column) {
  return (TensorRef(k, name, TensorKind()).row(row) + column).bytes().as<T>();
}

U32 expert_of_pair(KernelBuilder& k, const ColumnsProblem& p, U32 pair) {
  if (!p.has_experts) return 0;
  const U32 slots = k.scalar<uint32_t>("slots");
  const U32 token = pair / slots;
  return element<uint32_t>(k, "ids", token, pair - token * slots).load();
}

F32 input(KernelBuilder& k, U32 pair, U32 column) {
  return element<float>(k, "x", pair / k.scalar<uint32_t>("per_row"), column).load();
}

void for_each_column(KernelBuilder& k, const std::function<void(U32)>& body) {
  k.loop(k.block_index(1) * kThreads + k.thread_index(), k.scalar<uint32_t>("cols"), k.block_count(1) * kThreads, body);
}

Grid grid_of(int64_t rows, int64_t cols) { return {rows, std::min(ceil_div(cols, kThreads), kMostBlocksAcross)}; }

Kernel gather_columns(const ColumnsProblem& p, const Target& target) {
  KernelBuilder k("gather_columns", target, {kThreads});
  k.release_next_kernel();
  k.await_previous_kernel();
  const U32 pair = k.block_index();
  const U32 expert = expert_of_pair(k, p, pair);
  const Bool has_order = expert < k.scalar<uint32_t>("experts");
  for_each_column(k, [&](U32 column) {
    const U32 from = element<uint32_t>(k, "order", select(has_order, expert, U32(0)), column).load();
    const Bool known = has_order & (from < k.scalar<uint32_t>("cols"));
    k.when(~known, [&] { report_fault(k); });
    const F32 value = input(k, pair, select(known, from, U32(0)));
    element<float>(k, "y", pair, column).store(select(known, value, F32(0.0F)));
  });
  return k.finish();
}

Kernel sum_squares(const ColumnsProblem& p, const Target& target) {
  KernelBuilder k("sum_squares", target, {kThreads});
  k.release_next_kernel();
  k.await_previous_kernel();
  const U32 own = k.block_index();
  for_each_column(k, [&](U32 column) {
    const Var<float> sum = k.variable<float>();
    const Var<uint32_t> count = k.variable<uint32_t>();
    k.loop(k.scalar<uint32_t>("pairs"), [&](U32 pair) {
      const U32 expert = expert_of_pair(k, p, pair);
      k.when((expert >= k.scalar<uint32_t>("experts")) & (column == 0), [&] { report_fault(k); });
      k.when(expert == own, [&] {
        const F32 x = input(k, pair, column);
        sum.set(fma(x, x, *sum));
        count.add(1);
      });
    });
    const Ptr<float> total = element<float>(k, "sums", own, column);
    total.store(total.load() + *sum);
    k.when(column == 0, [&] {
      const Ptr<uint32_t> seen = k.global<uint32_t>("counts") + own;
      seen.store(seen.load() + *count);
    });
  });
  return k.finish();
}

}  // namespace

void lower(const GatherColumns& op, Plan& plan) {
  plan.launch(gather_columns, ColumnsProblem{static_cast<bool>(op.expert_ids)}, grid_of(op.y.rows, op.y.cols),
              pair_arguments(op.x, op.expert_ids, op.order.rows).tensor("order", op.order).tensor("y", op.y));
}

void lower(const SumSquares& op, Plan& plan) {
  plan.launch(sum_squares, ColumnsProblem{static_cast<bool>(op.expert_ids)}, grid_of(op.sums.rows, op.sums.cols),
              pair_arguments(op.x, op.expert_ids, op.sums.rows).tensor("sums", op.sums).tensor("counts", op.counts));
}

}  // namespace bitmill::gpu
