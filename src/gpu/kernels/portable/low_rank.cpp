// A thread owns one output for a run of rows. It keeps that output's column of the adapter in registers for as long as
// the rows have the same one, and fetches the first before the matmul has ended. So one row waits for memory once.
#include "ops/low_rank.h"

#include <algorithm>
#include <string>

#include "base/sizes.h"
#include "gpu/kernels/common/math.h"
#include "gpu/kernels/common/tensor_ref.h"
#include "gpu/kernels/lower.h"

namespace bitmill::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kMostHeldRanks = 32;
constexpr int kBlocksPerSm = 4;
constexpr int kStep = kRankStep;

struct LowRankProblem {
  int rank = 0;
  int parts = 0;
  TensorKind reduced;
  Activation activation = Activation::none;
  bool bias = false;
  bool gated = false;
  bool accumulate = false;
  bool one_row = false;

  auto operator<=>(const LowRankProblem&) const = default;
};

/// One column of the sums: the output's own or, if gated, also that of its up.
struct SumColumn {
  U32 index;
  U32 slices;  // where its part starts in `reduced`
  F32 bias;
  Vars<float> held;
};

Kernel low_rank(const LowRankProblem& p, const Target& target) {
  KernelBuilder k("low_rank", target, {kThreads, kBlocksPerSm});
  k.release_next_kernel();
  const U32 count = k.scalar<uint32_t>("count");
  const U32 outputs = k.scalar<uint32_t>("outputs");
  const U32 output = k.block_index() * kThreads + k.thread_index();
  const int held_ranks = std::min(p.rank, kMostHeldRanks);
  const auto at = [&](const std::string& name, U32 row, U32 column) {
    return k.global<float>(name) + k.scalar<uint64_t>(name + "_stride") * convert<uint64_t>(row) + column;
  };
  const auto expansion = [&](U32 row, const SumColumn& column) {
    return at("expansion", row, column.index).with(ir::Cache::constant).load();
  };

  // Before the wait: all that the matmul does not write.
  std::vector<SumColumn> columns;
  for (int half = 0; half < (p.gated ? 2 : 1); ++half) {
    const U32 own = min(output, outputs - 1);
    const U32 index = own + outputs * half;
    U32 part = 0;
    for (int i = 0; i + 1 < p.parts; ++i) {
      part = select(index >= k.scalar<uint32_t>("end" + std::to_string(i)), U32(i + 1), part);
    }
    const F32 bias = p.bias ? (k.constant<float>(half == 0 ? "bias" : "up_bias") + own).load() : F32(0.0F);
    columns.push_back({index, part * count * p.rank, bias, k.variables<float>(held_ranks)});
  }
  const auto adapter_of = [&](U32 row) { return (k.constant<uint32_t>("adapters") + row).load(); };
  const auto hold = [&](U32 adapter) {
    for (const SumColumn& column : columns) {
      Vals<float> values;
      for (int r = 0; r < held_ranks; ++r) values.push_back(expansion(adapter * p.rank + r, column));
      assign(column.held, values);
    }
  };
  const U32 run = k.scalar<uint32_t>("run");
  const U32 first_row = p.one_row ? U32(0) : k.block_index(1) * run;
  const U32 first_adapter = adapter_of(first_row);
  const Vars<uint32_t> held_adapter = k.variables<uint32_t>(1, min(first_adapter, count - 1));
  hold(*held_adapter[0]);
  k.await_previous_kernel();

  const auto finish_row = [&](U32 row, U32 asked) {
    // A row with no adapter reads the last one's numbers, and drops the result.
    const U32 adapter = min(asked, count - 1);
    const F32 before = p.accumulate ? at("y", row, output).load() : F32(0.0F);
    Vals<float> sums;
    for (const SumColumn& column : columns) {
      const F32 plain = at("sums", row, column.index).load() + column.bias;
      const TensorRef slice = TensorRef(k, "reduced", p.reduced).row(row) + (column.slices + adapter * p.rank);
      F32 update = 0.0F;
      for (int r = 0; r < held_ranks; r += kStep) {
        const Vals<float> factors = (slice + r).load(kStep);
        for (int i = 0; i < kStep; ++i) update = fma(factors[i], *column.held[r + i], update);
      }
      if (p.rank > held_ranks) {
        const Vars<float> total = k.variables<float>(1, update);
        k.loop(held_ranks, p.rank, kStep, [&](U32 r) {
          const Vals<float> factors = (slice + r).load(kStep);
          F32 more = *total[0];
          for (int i = 0; i < kStep; ++i) more = fma(factors[i], expansion(adapter * p.rank + r + i, column), more);
          assign(total, {more});
        });
        update = *total[0];
      }
      sums.push_back(select(asked < count, plain + update, plain));
    }
    at("y", row, output).store(fma(activate(p.activation, sums[0]), p.gated ? sums[1] : F32(1.0F), before));
    k.when((asked >= count) & ((asked >> 31) == 0), [&] { report_fault(k); });
  };
  k.when(output < outputs, [&] {
    if (p.one_row) return finish_row(first_row, first_adapter);
    k.loop(first_row, min(first_row + run, k.scalar<uint32_t>("rows")), 1, [&](U32 row) {
      const U32 asked = adapter_of(row);
      k.when((asked < count) & (asked != *held_adapter[0]), [&] {
        hold(asked);
        assign(held_adapter, {asked});
      });
      finish_row(row, asked);
    });
  });
  return k.finish();
}

}  // namespace

void lower(const LowRank& op, Plan& plan) {
  const int64_t blocks = ceil_div(op.y.cols, kThreads);
  const int64_t runs = ceil_div(2 * kBlocksPerSm * int64_t{plan.target().sm_count}, blocks);
  const int64_t run = ceil_div(op.y.rows, runs);
  Args args;
  args.tensor("sums", op.sums).tensor("reduced", op.reduced).tensor("expansion", op.expansion).tensor("y", op.y);
  args.pointer("adapters", op.adapters.data).pointer("bias", op.bias.data).pointer("up_bias", op.up_bias.data);
  args.integer("count", op.count()).integer("outputs", op.y.cols).integer("rows", op.y.rows).integer("run", run);
  for (int64_t i = 0; i < op.parts(); ++i) args.integer("end" + std::to_string(i), op.part_ends[i]);
  const LowRankProblem problem{.rank = static_cast<int>(op.rank),
                               .parts = static_cast<int>(op.parts()),
                               .reduced = op.reduced,
                               .activation = op.activation,
                               .bias = bool(op.bias),
                               .gated = op.gated,
                               .accumulate = op.accumulate,
                               .one_row = op.y.rows == 1};
  plan.launch(low_rank, problem, {blocks, ceil_div(op.y.rows, run)}, std::move(args));
  if (problem.one_row) plan.note_idle_blocks();  // its blocks are small, and so leave room too
}

}  // namespace bitmill::gpu
