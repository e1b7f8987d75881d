// One block a row. A thread takes one step of each of a tile's four spans, which is one mma's 16 values of k.
#include <bit>

#include "gpu/kernels/common/chain.h"
#include "gpu/kernels/common/math.h"
#include "gpu/kernels/common/tensor_ref.h"
#include "gpu/kernels/matmul/packed.h"
#include "gpu/lang/async.h"

namespace bitmill::gpu {
namespace {

constexpr int kMostThreads = 512;

struct PackProblem {
  PackFormat format;
  int cols = 0;
  TensorKind x;
  TensorKind norm;
  bool grouped = false;
  TensorKind y;  // grouped, and to be zeroed for a bad id
  int y_cols = 0;
  bool in_chain = false;

  auto operator<=>(const PackProblem&) const = default;
  [[nodiscard]] int steps() const { return round_up(cols, format.tile_cols) / 16; }
  [[nodiscard]] int steps_a_thread() const { return steps() > kMostThreads && !norm ? 2 : 1; }
  [[nodiscard]] int threads() const {
    return std::min(kMostThreads, round_up(ceil_div(steps(), steps_a_thread()), kWarpSize));
  }
  [[nodiscard]] bool one_pass() const { return steps() <= steps_a_thread() * threads(); }
};

/// [span][4]. Zeros past the row's end.
Vals<float> load_step(const PackProblem& p, const TensorRef& row, U32 step) {
  const int steps_a_tile = p.format.tile_cols / 16;
  const U32 first = step / steps_a_tile * p.format.tile_cols + step % steps_a_tile * 4;
  const bool all_inside = p.steps() * 16 == p.cols && p.steps() % (p.steps_a_thread() * p.threads()) == 0;
  Vals<float> values;
  for (int span = 0; span < 4; ++span) {
    const int offset = span * p.format.tile_cols / 4;
    for (const F32& v : all_inside ? (row + first + offset).load(4) : row.load_within(first + offset, 4, p.cols)) {
      values.push_back(v);
    }
  }
  return values;
}

void store_step(KernelBuilder& k, const PackProblem& p, U32 place, U32 step, const Vals<float>& values, F32 scale) {
  const int tokens = p.format.block_tokens;
  const U32 token = place % tokens;
  const U32 line = (place / tokens * (p.steps() / 4) + step / 4) * tokens + token;
  for (int i = 0; i < 2; ++i) {
    Vals<uint32_t> pairs;
    for (int span = 0; span < 4; ++span) {
      const F32 low = values[4 * span + 2 * i] * scale;
      const F32 high = values[4 * span + 2 * i + 1] * scale;
      pairs.push_back(p.format.kind == ir::MmaKind::bf16 ? pack_bf16(low, high)
                                                         : bitcast<uint32_t>(pack_f16(low, high)));
    }
    const U32 chunk = (step % 4 * 2 + i) ^ token % 8;
    (k.global<uint8_t>("values") + mul_wide(line, SwizzledTile::kRowBytes) + chunk * 16).as<uint32_t>().store(pairs);
  }
}

using Steps = std::vector<Vals<float>>;

Steps load_steps(KernelBuilder& k, const PackProblem& p, const TensorRef& row, U32 first) {
  Steps steps;
  for (int i = 0; i < p.steps_a_thread(); ++i) steps.push_back(load_step(p, row, first + i * k.threads()));
  return steps;
}

Steps load_gains(KernelBuilder& k, const PackProblem& p, U32 first) {
  if (!p.norm) return {static_cast<size_t>(p.steps_a_thread()), Vals<float>(16, 1.0F)};
  return load_steps(k, p, TensorRef(k, "norm", p.norm, ir::Cache::constant), first);
}

// A row that takes one pass stays in registers; a longer one is read twice.
void pack_row(KernelBuilder& k, const PackProblem& p, U32 row, const Steps& early_gains) {
  const U32 place = p.grouped ? (k.global<uint32_t>("places") + row).load() : row;
  const TensorRef x = TensorRef(k, "x", p.x).row(p.grouped ? row / k.scalar<uint32_t>("pairs_a_row") : row);
  const Var<float> squares = k.variable<float>();
  const Var<float> largest = k.variable<float>();
  const auto load = [&](U32 first) {
    Steps steps = load_steps(k, p, x, first);
    const Steps gains = p.one_pass() ? early_gains : load_gains(k, p, first);
    for (size_t s = 0; s < steps.size(); ++s) {
      squares.add(sum_of_squares(steps[s]));
      for (int i = 0; i < 16; ++i) steps[s][i] = steps[s][i] * gains[s][i];
      largest.set(max(*largest, max_magnitude(steps[s])));
    }
    return steps;
  };
  const int stride = p.steps_a_thread() * k.threads();
  const Steps kept = p.one_pass() ? load(k.thread_index()) : Steps();
  if (!p.one_pass()) k.loop(k.thread_index(), p.steps(), stride, load);

  const F32 first_squares = *squares;
  const HalfRange range(bitcast<uint32_t>(block_max(k, *largest)));
  k.when(
      p.grouped ? place != ~0U : Bool(true),
      [&] {
        k.loop(k.thread_index(), p.steps(), stride, [&](U32 first) {
          const Steps steps = p.one_pass() ? kept : load(first);
          for (int i = 0; i < std::ssize(steps); ++i) {
            const U32 step = first + i * k.threads();
            k.when(step < p.steps(), [&] { store_step(k, p, place, step, steps[i], range.scale); });
          }
        });
      },
      [&] {
        if (!p.y) return;
        const TensorRef y = TensorRef(k, "y", p.y).row(row);
        k.loop(k.thread_index(), p.y_cols, k.threads(), [&](U32 column) { (y + column).store(0.0F); });
      });
  const F32 mean = p.norm ? block_sum(k, first_squares) * (1 / static_cast<float>(p.cols)) : 0.0F;
  const F32 factor = p.norm ? range.factor * rsqrt(mean + k.scalar<float>("eps")) : range.factor;
  k.when((k.thread_index() == 0) & (place != ~0U), [&] { (k.global<float>("factors") + place).store(factor); });
}

Kernel pack(const PackProblem& p, const Target& target) {
  KernelBuilder k("pack", target, {p.threads(), kChainBlocksPerSm});
  k.release_next_kernel();
  const Steps gains = p.one_pass() ? load_gains(k, p, k.thread_index()) : Steps();
  k.await_previous_kernel();
  k.when(k.block_index() < k.scalar<uint32_t>("rows"), [&] { pack_row(k, p, k.block_index(), gains); });
  if (p.in_chain) claim_half_of_sm(k);
  return k.finish();
}

}  // namespace

Packed lower_pack(const Matmul& op, int64_t experts, const PackFormat& format, Plan& plan) {
  PackProblem p{format, static_cast<int>(op.x.cols), op.x, op.norm.weight};
  Packed packed{format};
  const int64_t rows = product_rows(op);
  const int sm_count = plan.target().sm_count;
  p.in_chain = packed.in_chain = format.block_tokens <= 32 && rows <= std::max(32, 2 * sm_count);
  Args args;
  int64_t blocks = ceil_div(rows, format.block_tokens);
  if (op.expert_ids) {
    packed.groups = lower_sort(op.expert_ids, experts, format.block_tokens, p.in_chain, plan);
    blocks = packed.groups->most_blocks;
    p.grouped = true;
    p.y = op.accumulate || op.expert_mix ? Tensor{} : op.y;
    p.y_cols = static_cast<int>(op.y.cols);
    args.pointer("places", packed.groups->places).integer("pairs_a_row", rows / op.x.rows).tensor("y", op.y);
  }
  packed.values = plan.scratch(blocks * format.block_tokens * p.steps() * 32);
  packed.factors = plan.scratch(blocks * format.block_tokens * 4);
  args.tensor("x", op.x).tensor("norm", op.norm.weight).real("eps", op.norm.eps);
  args.pointer("values", packed.values).pointer("factors", packed.factors).integer("rows", rows);
  plan.launch(pack, p, {p.in_chain ? round_up(rows, sm_count) : rows}, std::move(args));
  return packed;
}

}  // namespace bitmill::gpu
