// With `batch_invariant`, a row's bits are the same however the rows are cut into calls.
#include <bit>
#include <cmath>
#include <numeric>

#include "base/sizes.h"
#include "selftest/cases/cases.h"

namespace bitmill::selftest {
namespace {

/// Runs the op on rows [first, first + y.rows), and writes y.
using RunRows = std::function<void(int64_t first, const Tensor& y)>;

/// Once whole, and once in pieces on both sides of each choice of kernel.
void expect_same_bits(Rig& rig, int64_t rows, int64_t cols, double tolerance, const RunRows& run) {
  const Tensor whole = rig.output(DType::f32, rows, cols);
  const Tensor cut = rig.output(DType::f32, rows, cols);
  run(0, whole);
  int64_t first = 0;
  for (const int64_t count : {int64_t{1}, int64_t{3}, int64_t{12}, int64_t{1}, int64_t{40}, int64_t{100}, rows}) {
    const int64_t taken = std::min(count, rows - 1 - first);
    if (taken > 0) run(first, cut.row_range(first, taken));
    first += taken;
  }
  run(first, cut.row_range(first, 1));
  rig.expect("y", whole, tolerance);
  if (rig.is_dry()) return;
  const auto bits = [](float v) { return std::bit_cast<uint32_t>(v); };
  rig.require(std::ranges::equal(rig.read(whole), rig.read(cut), {}, bits, bits), "the pieces differ from the whole");
}

Batch stretch(Rig& rig, int64_t first, int64_t rows) {
  std::vector<int32_t> positions(rows);
  std::iota(positions.begin(), positions.end(), static_cast<int32_t>(first));
  return {.positions = rig.ints(1, positions),
          .starts = rig.ints(1, std::array{0, static_cast<int32_t>(rows)}),
          .single_rows = rows == 1 ? 1 : 0};
}

void run_matmul(Rig& rig, const WeightSpec& spec, int64_t rows) {
  constexpr int64_t kSlots = 2;
  Matmul op{.w = rig.weights(spec), .batch_invariant = true};
  const Tensor x = rig.normal(DType::f32, rows, spec.cols);
  const int64_t outputs = op.w.weights->shape().outputs();
  std::vector<int32_t> ids(rows * kSlots);
  for (int32_t& id : ids) id = rig.random().below(spec.experts);
  const Tensor all_ids = rig.ints(rows, ids);
  const Tensor mix = rig.normal(DType::f32, rows, kSlots);
  op.norm = rig.rms_scale(spec.cols);
  if (spec.gated) op.activation = Activation::silu;
  if (!spec.gated && spec.experts == 1) op.bias = rig.normal(DType::f32, 1, outputs);
  const double tolerance = matmul_tolerance(rig.arithmetic(), format_named(spec.parts[0].format), DType::f32, false);
  expect_same_bits(rig, rows, outputs, spec.gated ? 2 * tolerance : tolerance, [&](int64_t first, const Tensor& y) {
    op.x = x.row_range(first, y.rows);
    op.y = y;
    if (spec.experts > 1) op.expert_ids = all_ids.row_range(first, y.rows);
    if (spec.experts > 1) op.expert_mix = mix.row_range(first, y.rows);
    rig.run(op);
  });
}

/// The second matmul's input is packed by the first if they are run together, as only the whole is.
void run_two_matmuls(Rig& rig, int64_t cols, int64_t rows) {
  const Tensor x = rig.normal(DType::f32, rows, cols);
  const Tensor between = rig.output(DType::f32, rows, cols);
  Matmul before{.w = rig.weights({{{"Q8_0", cols}}, cols}), .batch_invariant = true};
  Matmul after{.w = rig.weights({{{"Q8_0", 16}}, cols}), .norm = rig.rms_scale(cols), .batch_invariant = true};
  const double tolerance = 2 * matmul_tolerance(rig.arithmetic(), format_named("Q8_0"), DType::f32, false);
  expect_same_bits(rig, rows, 16, tolerance, [&](int64_t first, const Tensor& y) {
    before.x = x.row_range(first, y.rows);
    before.y = after.x = between.row_range(first, y.rows);
    after.y = y;
    if (y.rows == rows) return rig.device().run(std::vector<Op>{before, after}, {});
    rig.run(before);
    rig.run(after);
  });
}

void run_attention(Rig& rig, const KvLayout& layout, int64_t window, int64_t rows) {
  constexpr int64_t kGroup = 3;
  const int64_t width = layout.heads * layout.head_dim;
  const int64_t q_width = kGroup * layout.heads * layout.value_dim();
  const int64_t rotary_dim = layout.head_dim - layout.latent;
  const Tensor qkv = rig.normal(DType::f32, rows, q_width + 2 * width);
  const Tensor q_rotary = layout.latent > 0 ? rig.normal(DType::f32, rows * kGroup, rotary_dim) : Tensor();
  const Tensor table = rig.ints(1, rig.random().permutation(ceil_div(rows, kPageTokens)));
  Attention op{.cache = rig.cache(table.cols, layout),
               .scale = 1.5F / std::sqrt(static_cast<float>(layout.head_dim)),
               .q_norm = layout.latent > 0 ? RmsScale() : rig.rms_scale(layout.head_dim),
               .k_norm = rig.rms_scale(layout.value_dim()),
               .rotation = rig.rotation(rotary_dim / 2),
               .variant = {.window = window},
               .batch_invariant = true};
  expect_same_bits(rig, rows, q_width, attention_tolerance(layout.type), [&](int64_t first, const Tensor& y) {
    const Tensor own = qkv.row_range(first, y.rows);
    op.q = own.col_range(2 * width, y.cols);
    op.k = own.col_range(0, width);
    if (layout.latent > 0) {
      op.q_rotary = q_rotary.row_range(first * kGroup, y.rows * kGroup);
    } else {
      op.v = own.col_range(width, width);
    }
    op.y = y;
    op.batch = stretch(rig, first, y.rows);
    op.batch.page_table = table;
    rig.run(op);
  });
}

void run_delta_net(Rig& rig, const DeltaShape& s, int64_t rows) {
  const int64_t width = s.heads * s.value_dim;
  const Tensor inputs = rig.normal(DType::f32, rows, s.channels() + width + 2 * s.heads);
  DeltaNet op{.shape = s,
              .filter = rig.normal(DType::f32, s.channels(), s.taps, 0.5F),
              .decay_rate = rig.floats(DType::f32, 1, std::vector(s.heads, -0.1F)),
              .decay_bias = rig.normal(DType::f32, 1, s.heads),
              .norm = rig.rms_scale(s.value_dim),
              .states = rig.output(DType::f32, 1, s.state_floats()),
              .batch_invariant = true};
  expect_same_bits(rig, rows, width, kF32Tolerance, [&](int64_t first, const Tensor& y) {
    const Tensor own = inputs.row_range(first, y.rows);
    op.qkv = own.col_range(0, s.channels());
    op.gate = own.col_range(s.channels(), width);
    op.strength = own.col_range(s.channels() + width, s.heads);
    op.decay = own.col_range(s.channels() + width + s.heads, s.heads);
    op.y = y;
    op.batch = stretch(rig, first, y.rows);
    op.batch.state_slots = rig.ints(1, std::array{0, 0});
    rig.run(op);
  });
}

}  // namespace

void add_invariance_cases(std::vector<Case>& cases) {
  const auto matmul = [&](const WeightSpec& spec, int64_t rows) {
    const PartSpec& part = spec.parts[0];
    cases.push_back({fmt::format("invariant/matmul/{}/m{}/n{}/k{}/", part.format, rows, part.rows, spec.cols) +
                         tag(spec.gated, "gated") + tag("experts", spec.experts > 1 ? spec.experts : 0),
                     cost_of(4 * rows * part.rows * spec.cols), [=](Rig& rig) { run_matmul(rig, spec, rows); }});
  };
  matmul({{{"Q4_K", 48}, {"Q6_K", 16}}, 1024}, 70);
  matmul({{{"Q8_0", 32}}, 320, 1, true}, 70);
  matmul({{{"Q4_K", 32}}, 256, 8}, 70);
  matmul({{{"F32", 24}}, 1024}, 70);
  matmul({{{"Q4_K", 1024}, {"Q6_K", 256}}, 4096}, 1200);
  matmul({{{"Q4_K", 768}}, 2048, 32, true}, 600);
  matmul({{{"F32", 128}}, 2048}, 600);
  for (const auto& [cols, rows] : {std::pair<int64_t, int64_t>{512, 20}, {4096, 150}}) {
    cases.push_back({fmt::format("invariant/two_matmuls/m{}/k{}/", rows, cols), cost_of(2 * rows * cols * cols),
                     [cols, rows](Rig& rig) { run_two_matmuls(rig, cols, rows); }});
  }

  const auto attention = [&](const KvLayout& layout, int64_t window, int64_t rows) {
    cases.push_back({fmt::format("invariant/attention/m{}/d{}/", rows, layout.head_dim) + tag("window", window) +
                         tag(layout.type == KvType::int8, "int8") + tag("latent", layout.latent),
                     cost_of(6 * rows * rows * layout.heads * layout.head_dim),
                     [=](Rig& rig) { run_attention(rig, layout, window, rows); }});
  };
  attention({1, 64}, 0, 170);
  attention({1, 32, KvType::int8}, 37, 170);
  attention({1, 160, KvType::f16, 128}, 0, 100);
  attention({2, 128}, 0, 700);
  attention({2, 256}, 200, 500);

  cases.push_back(
      {"invariant/delta_net/m70/d32/", Cost::tiny, [](Rig& rig) { run_delta_net(rig, {1, 2, 32, 32, 4}, 70); }});
}

}  // namespace bitmill::selftest
