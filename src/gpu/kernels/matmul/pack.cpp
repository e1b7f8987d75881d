// One block a row. A thread takes one step of each of a tile's four spans, which is one mma's 16 values of k.
#include <bit>

#include "gpu/kernels/common/math.h"
#include "gpu/kernels/common/tensor_ref.h"
#include "gpu/kernels/matmul/packed.h"
#include "gpu/lang/async.h"

namespace bitmill::gpu {
namespace {

constexpr int kMostThreads = 1024;

struct PackProblem {
  PackFormat format;
  int cols = 0;
  TensorKind x;
  TensorKind norm;
  bool grouped = false;
  TensorKind y;  // grouped, and to be zeroed for a bad id
  int y_cols = 0;

  auto operator<=>(const PackProblem&) const = default;
  [[nodiscard]] int steps() const { return round_up(cols, format.tile_cols) / 16; }
  [[nodiscard]] int threads() const { return std::min(kMostThreads, round_up(steps(), kWarpSize)); }
};

/// [span][4]. Zeros past the row's end.
Vals<float> load_step(const PackProblem& p, const TensorRef& row, U32 step) {
  const int steps_a_tile = p.format.tile_cols / 16;
  const U32 first = step / steps_a_tile * p.format.tile_cols + step % steps_a_tile * 4;
  const bool all_inside = p.steps() * 16 == p.cols && p.steps() % p.threads() == 0;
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
      pairs.push_back(p.format.kind == ir::MmaKind::bf16 ? pack_bf16(low, high) : bitcast<uint32_t>(pack_f16(low, high)));
    }
    const U32 chunk = (step % 4 * 2 + i) ^ token % 8;
    (k.global<uint8_t>("values") + mul_wide(line, SwizzledTile::kRowBytes) + chunk * 16).as<uint32_t>().store(pairs);
  }
}

Kernel pack(const PackProblem& p, const Target& target) {
  KernelBuilder k("pack", target, {p.threads()});
  k.release_next_kernel();
  const auto load_gains = [&](U32 step) {
    return p.norm ? load_step(p, TensorRef(k, "norm", p.norm, ir::Cache::constant), step) : Vals<float>(16, 1.0F);
  };
  // A row that takes one pass stays in registers; a longer one is read twice.
  const bool one_pass = p.steps() <= p.threads();
  const Vals<float> early_gains = one_pass ? load_gains(k.thread_index()) : Vals<float>();
  k.await_previous_kernel();

  const U32 row = k.block_index();
  const U32 place = p.grouped ? (k.global<uint32_t>("places") + row).load() : row;
  const TensorRef x = TensorRef(k, "x", p.x).row(p.grouped ? row / k.scalar<uint32_t>("pairs_a_row") : row);
  const Var<float> squares = k.variable<float>();
  const Var<float> largest = k.variable<float>();
  const auto load = [&](U32 step) {
    Vals<float> values = load_step(p, x, step);
    const Vals<float> gains = one_pass ? early_gains : load_gains(step);
    squares.add(sum_of_squares(values));
    for (int i = 0; i < 16; ++i) values[i] = values[i] * gains[i];
    largest.set(max(*largest, max_magnitude(values)));
    return values;
  };
  const Vals<float> kept = one_pass ? load(k.thread_index()) : Vals<float>();
  if (!one_pass) k.loop(k.thread_index(), p.steps(), k.threads(), load);

  // The largest value goes to between 2^14 and 2^15. The exponents are biased by 127.
  const U32 exponent = max(bitcast<uint32_t>(block_max(k, *largest)) >> 23, 32);
  const F32 scale = bitcast<float>((2 * 127 + 14 - exponent) << 23);
  F32 factor = bitcast<float>((exponent - 14) << 23);
  if (p.norm) {
    factor = factor * rsqrt(fma(block_sum(k, *squares), 1 / static_cast<float>(p.cols), k.scalar<float>("eps")));
  }
  k.when(
      p.grouped ? place != ~0U : Bool(true),
      [&] {
        k.loop(k.thread_index(), p.steps(), k.threads(),
               [&](U32 step) { store_step(k, p, place, step, one_pass ? kept : load(step), scale); });
        k.when(k.thread_index() == 0, [&] { (k.global<float>("factors") + place).store(factor); });
      },
      [&] {
        if (!p.y) return;
        const TensorRef y = TensorRef(k, "y", p.y).row(row);
        k.loop(k.thread_index(), p.y_cols, k.threads(), [&](U32 column) { (y + column).store(0.0F); });
      });
  return k.finish();
}

}  // namespace

Packed lower_pack(const Matmul& op, int64_t experts, const PackFormat& format, Plan& plan) {
  PackProblem p{format, static_cast<int>(op.x.cols), op.x, op.norm.weight};
  Packed packed{format};
  Args args;
  int64_t blocks = ceil_div(op.y.rows, format.block_tokens);
  if (op.expert_ids) {
    packed.groups = lower_sort(op.expert_ids, experts, format.block_tokens, plan);
    blocks = packed.groups->most_blocks;
    p.grouped = true;
    p.y = op.accumulate ? Tensor{} : op.y;
    p.y_cols = static_cast<int>(op.y.cols);
    args.pointer("places", packed.groups->places).integer("pairs_a_row", op.y.rows / op.x.rows).tensor("y", op.y);
  }
  packed.values = plan.scratch(blocks * format.block_tokens * p.steps() * 32);
  packed.factors = plan.scratch(blocks * format.block_tokens * 4);
  args.tensor("x", op.x).tensor("norm", op.norm.weight).real("eps", op.norm.eps);
  args.pointer("values", packed.values).pointer("factors", packed.factors);
  plan.launch(pack, p, {op.y.rows}, std::move(args));
  return packed;
}

}  // namespace bitmill::gpu
