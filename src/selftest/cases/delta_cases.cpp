// Gated DeltaNet. A state's layout is the device's own, so it is judged by the steps that follow from it.
#include <algorithm>
#include <cmath>

#include "selftest/cases/cases.h"

namespace bitmill::selftest {
namespace {

using Rows = std::vector<int32_t>;  // of each sequence in a step

enum class Keys { varied, alike, long_memory, no_memory };

struct DeltaSpec {
  DeltaShape shape;
  std::vector<Rows> steps;
  bool keys_tiled = false;
  bool moves = false;  // each step leaves its states in other slots
  Keys keys = Keys::varied;
  int value_exponent = 0;  // v's share of the filter is multiplied by this power of two
  Placement placement = Placement::plain;
  Activation gate = Activation::silu;
  bool projects = false;  // y goes on to a matmul, for which a GPU may pack it
};

std::vector<float> uniform(Rig& rig, int64_t count, float low, float high) {
  std::vector<float> values(count);
  for (float& v : values) v = rig.random().uniform(low, high);
  return values;
}

DeltaNet make_layer(Rig& rig, const DeltaSpec& spec, int64_t slots) {
  const DeltaShape& s = spec.shape;
  const float fastest = spec.keys == Keys::varied ? -0.5F : spec.keys == Keys::no_memory ? -300.0F : -0.002F;
  std::vector<float> filter = rig.random().normals(s.channels() * s.taps, 0.5F, spec.keys == Keys::alike ? 0.5F : 0.0F);
  for (float& tap : std::span(filter).last(s.heads * s.value_dim * s.taps)) tap = std::ldexp(tap, spec.value_exponent);
  return {.shape = s,
          .filter = rig.floats(DType::f32, s.channels(), filter),
          .decay_rate = rig.floats(DType::f32, 1, uniform(rig, s.heads, fastest, 0)),
          .decay_bias = rig.normal(DType::f32, 1, s.heads, 3),
          .norm = {rig.normal(DType::f32, 1, s.value_dim, 0.2F, 1), 1e-4F},
          .keys_tiled = spec.keys_tiled,
          .states = rig.output(DType::f32, slots, s.state_floats()),
          .gate_activation = spec.gate};
}

void add_inputs(Rig& rig, const DeltaSpec& spec, int64_t rows, DeltaNet& op) {
  const DeltaShape& s = spec.shape;
  op.qkv = rig.normal(DType::f32, rows, s.channels(), 1, spec.keys == Keys::alike ? 2.0F : 0.0F);
  op.gate = rig.normal(DType::f32, rows, s.heads * s.value_dim);
  const Tensor gates = rig.normal(DType::f32, rows, 2 * s.heads, 2);
  op.strength = gates.col_range(0, s.heads);
  op.decay = gates.col_range(s.heads, s.heads);
  op.y = rig.output(DType::f32, rows, s.heads * s.value_dim);
}

void run_and_project(Rig& rig, const DeltaNet& op) {
  const Matmul project{op.y, rig.weights({{{"F16", 40}}, op.y.cols}), rig.output(DType::f32, op.y.rows, 40)};
  rig.device().compile({op, project})->run();
  rig.expect("projected", project.y, matmul_tolerance(rig.arithmetic(), format_named("F16"), DType::f32, false));
}

void run_steps(Rig& rig, const DeltaSpec& spec) {
  const int64_t sequences = std::ssize(spec.steps[0]);
  DeltaNet op = make_layer(rig, spec, 2 * sequences + 1);
  rig.place(spec.placement);
  std::vector<int32_t> slots = rig.random().permutation(op.states.rows);
  Rows fed(sequences);
  bool tensor_cores = false;
  for (size_t step = 0; step < spec.steps.size(); ++step) {
    const Rows& rows = spec.steps[step];
    std::vector<int32_t> positions;
    std::vector<int32_t> starts{0};
    std::vector<int32_t> from_and_to;
    for (int64_t s = 0; s < sequences; ++s) {
      for (int32_t i = 0; i < rows[s]; ++i) positions.push_back(fed[s]++);
      starts.push_back(starts.back() + rows[s]);
      from_and_to.push_back(slots[s]);
      if (spec.moves) std::swap(slots[s], slots[sequences + s]);
      from_and_to.push_back(slots[s]);
      tensor_cores |= rows[s] > 1 && rig.arithmetic() == Arithmetic::half;
    }
    op.batch = {.positions = rig.ints(1, positions),
                .starts = rig.ints(1, starts),
                .single_rows = std::ranges::find_if(rows, [](int32_t count) { return count > 1; }) - rows.begin(),
                .state_slots = rig.ints(sequences, from_and_to)};
    add_inputs(rig, spec, starts.back(), op);
    spec.projects ? run_and_project(rig, op) : rig.run(op);
    rig.expect(fmt::format("y{}", step), op.y, tensor_cores ? attention_tolerance(KvType::f16) : kF32Tolerance);
  }
}

Case delta_case(const DeltaSpec& spec) {
  const DeltaShape& s = spec.shape;
  std::string name = fmt::format("delta_net/h{}x{}/d{}x{}/taps{}/s{}/m", s.key_heads, s.heads / s.key_heads, s.key_dim,
                                 s.value_dim, s.taps, spec.steps[0].size());
  int64_t work = 0;
  for (const Rows& rows : spec.steps) {
    name += fmt::format("{}{}", work > 0 ? "+" : "", rows.back());
    for (const int32_t count : rows) work += count * (4 * s.state_floats() + kWorkPerValue * s.channels());
  }
  name += "/" + tag(spec.keys_tiled, "tiled") + tag(spec.gate == Activation::sigmoid, "sigmoid") +
          tag(spec.moves, "moves") + tag(spec.keys == Keys::alike, "alike") +
          tag(spec.keys == Keys::long_memory, "long_memory") + tag(spec.keys == Keys::no_memory, "no_memory") +
          tag("v2^", spec.value_exponent) + tag(spec.placement) + tag(spec.projects, "projects");
  return {name, cost_of(work), [spec](Rig& rig) { run_steps(rig, spec); }, spec.projects};
}

/// Each step keeps the states after its last `kept` rows, and the next goes on from one of those, in the same slots.
Case rollback_case(const DeltaShape& shape, const Rows& rows, int32_t kept) {
  const auto body = [=](Rig& rig) {
    const DeltaSpec spec{.shape = shape, .keys = Keys::long_memory};
    const int64_t sequences = std::ssize(rows);
    DeltaNet op = make_layer(rig, spec, sequences * kept);
    Rows fed(sequences);
    Rows undone(sequences);
    for (int32_t step = 0; step <= kept; ++step) {
      std::vector<int32_t> positions;
      std::vector<int32_t> starts{0};
      std::vector<int32_t> slots;
      for (int32_t s = 0; s < sequences; ++s) {
        for (int32_t i = 0; i < rows[s]; ++i) positions.push_back(fed[s] + i);
        starts.push_back(starts.back() + rows[s]);
        slots.push_back(s * kept + undone[s]);
        for (int32_t j = 0; j < kept; ++j) slots.push_back(j < rows[s] ? s * kept + j : -1);
        undone[s] = (step + s) % std::min(kept, rows[s]);
        fed[s] += rows[s] - undone[s];
      }
      op.batch = {.positions = rig.ints(1, positions),
                  .starts = rig.ints(1, starts),
                  .state_slots = rig.ints(sequences, slots)};
      add_inputs(rig, spec, starts.back(), op);
      rig.run(op);
      rig.expect(fmt::format("y{}", step), op.y, kF32Tolerance);
    }
  };
  return {fmt::format("delta_net/rollback/h{}/d{}/s{}/keep{}/", shape.heads, shape.key_dim, rows.size(), kept),
          cost_of(4 * shape.state_floats() * std::ssize(rows) * (kept + 1) * rows.back()), body};
}

void run_bad_slot(Rig& rig, int32_t rows) {
  const DeltaSpec spec{{1, 2, 16, 16, 4}};
  DeltaNet op = make_layer(rig, spec, 2);
  add_inputs(rig, spec, 2 * int64_t{rows}, op);
  std::vector<int32_t> positions(2 * size_t(rows));
  for (int32_t i = 0; i < 2 * rows; ++i) positions[i] = i % rows;
  op.batch = {.positions = rig.ints(1, positions),
              .starts = rig.ints(1, std::array{0, rows, 2 * rows}),
              .state_slots = rig.ints(2, std::array{0, 2, 1, 1})};
  rig.run_faulting(op);
  rig.expect("y", op.y.row_range(rows, rows), attention_tolerance(KvType::f16));
}

}  // namespace

Case draw_delta_case(Chooser& choose) {
  const int64_t key_heads = choose.size(2);
  DeltaSpec spec{
      .shape = {key_heads, key_heads * choose.size(3), 16 * choose.size(8), 16 * choose.size(8), choose.between(2, 8)},
      .keys_tiled = choose.one_in(2),
      .moves = choose.one_in(2),
      .placement = draw_placement(choose)};
  spec.steps.assign(3, Rows(choose.size(3)));
  for (Rows& rows : spec.steps) {
    for (int32_t& count : rows) count = static_cast<int32_t>(choose.one_in(2) ? choose.size(70) : 1);
  }
  return delta_case(spec);
}

void add_delta_cases(std::vector<Case>& cases) {
  constexpr DeltaShape kSmall{2, 4, 32, 32, 4};
  constexpr DeltaShape kWide{1, 2, 128, 128, 4};
  constexpr DeltaShape kQwen{16, 32, 128, 128, 4};
  const std::vector<Rows> decode(5, Rows{1, 1});
  const std::vector<Rows> ragged{{1, 33, 2, 64}, {1, 1, 31, 2}, {1, 1, 1, 1}, {3, 1, 2, 5}};
  for (const DeltaSpec& spec : std::vector<DeltaSpec>{
           {kSmall, decode},
           {kSmall, decode, true, true},
           {kSmall, ragged},
           {kSmall, ragged, true, true},
           {.shape = kSmall, .steps = ragged, .placement = Placement::misaligned},
           {.shape = kSmall, .steps = {{70}, {1}}, .keys = Keys::alike},
           {.shape = kSmall, .steps = {{300}, {1}}, .keys = Keys::long_memory},
           {.shape = kSmall, .steps = {{70}, {1}}, .keys = Keys::no_memory},
           {.shape = kSmall, .steps = {{70}, {1}, {40}}, .value_exponent = 30},
           {.shape = kSmall, .steps = {{70}, {1}, {40}}, .value_exponent = -30},
           {.shape = kSmall, .steps = {{70}, {1}}, .gate = Activation::sigmoid},
           {{1, 3, 48, 16, 2}, ragged},
           {{1, 1, 16, 112, 7}, ragged},
           {{1, 1, 16, 64, 8}, ragged},
           {.shape = kSmall, .steps = {{1, 1, 1}, {1, 4, 2}}, .projects = true},
           {.shape = kWide, .steps = {{1, 1}, {3, 1}}, .projects = true},
           {.shape = kQwen, .steps = {Rows(5, 1)}, .projects = true},
           {kWide, decode},
           {kWide, {{100}, {1}}},
           {kQwen, {Rows(9, 1), Rows(9, 1)}},
           {kQwen, {{1, 200, 70}, {1, 1, 1}}, true},
           {.shape = kWide, .steps = {{4096}, {1}}, .keys = Keys::long_memory},
       }) {
    cases.push_back(delta_case(spec));
  }
  cases.push_back(rollback_case(kSmall, {1, 3, 14, 4}, 4));
  cases.push_back(rollback_case(kWide, {6}, 6));
  for (const int32_t rows : {1, 40}) {
    cases.push_back(
        {fmt::format("delta_net/bad_slot/m{}/", rows), Cost::tiny, [=](Rig& rig) { run_bad_slot(rig, rows); }, true});
  }
}

}  // namespace bitmill::selftest
