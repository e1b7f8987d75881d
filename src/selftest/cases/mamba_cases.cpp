// The short convolution and Mamba 2. A state's layout is the device's own, so it is judged by the steps that follow.
#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>

#include "base/sizes.h"
#include "selftest/cases/cases.h"

namespace bitmill::selftest {
namespace {

using enum DType;
using RowCounts = std::vector<int32_t>;  // of each sequence in a step

/// Where a sequence goes on from after a step.
enum class Resumes { in_place, in_another_slot, before_its_last_row };

struct Schedule {
  std::vector<RowCounts> steps;
  Resumes resumes = Resumes::in_place;
  Placement placement = Placement::plain;
};

/// One of the two ops with its constants. It reads its inputs side by side from one tensor.
struct RecurrentLayer {
  int64_t inputs;
  int64_t outputs;
  int64_t state_floats;
  std::function<Op(const Tensor& inputs, const Tensor& y, const Tensor& states, const Batch& batch)> op;
};

struct LayerSpec {
  std::string name;
  int64_t work;  // of a row
  std::function<RecurrentLayer(Rig&)> make;
};

LayerSpec conv_layer(int64_t channels, int64_t taps, bool gated) {
  const auto make = [=](Rig& rig) {
    const ShortConv constants{.filter = rig.normal(f32, taps, channels, 0.5F),
                              .bias = gated ? Tensor() : rig.normal(f32, 1, channels),
                              .activation = gated ? Activation::none : Activation::silu};
    const auto op = [=](const Tensor& inputs, const Tensor& y, const Tensor& states, const Batch& batch) {
      ShortConv conv = constants;
      conv.x = inputs.col_range(0, channels);
      if (gated) conv.input_gate = inputs.col_range(channels, channels);
      if (gated) conv.output_gate = inputs.col_range(2 * channels, channels);
      conv.y = y;
      conv.states = states;
      conv.batch = batch;
      return Op(conv);
    };
    return RecurrentLayer{(gated ? 3 : 1) * channels, channels, (taps - 1) * channels, op};
  };
  return {fmt::format("short_conv/c{}/taps{}/", channels, taps) + tag(gated, "gated"), 4 * kWorkPerValue * channels,
          make};
}

LayerSpec scan_layer(const MambaShape& s) {
  const auto make = [=](Rig& rig) {
    std::vector<float> rates(s.heads);  // from a head that hardly forgets to one that keeps nothing
    for (int64_t head = 0; head < s.heads; ++head) rates[head] = std::array{-0.02F, -0.7F, -1e-4F, -300.0F}[head % 4];
    const Mamba2 constants{.shape = s,
                           .decay_rate = rig.floats(f32, 1, rates),
                           .step_bias = rig.normal(f32, 1, s.heads, 2),
                           .skip = rig.normal(f32, 1, s.heads),
                           .norm = rig.rms_scale(s.width())};
    const auto op = [=](const Tensor& inputs, const Tensor& y, const Tensor& states, const Batch& batch) {
      Mamba2 scan = constants;
      scan.gate = inputs.col_range(0, s.width());
      scan.xbc = inputs.col_range(s.width(), s.channels());
      scan.step = inputs.col_range(s.width() + s.channels(), s.heads);
      scan.y = y;
      scan.states = states;
      scan.batch = batch;
      return Op(scan);
    };
    return RecurrentLayer{s.width() + s.channels() + round_up(s.heads, 4), s.width(), s.state_floats(), op};
  };
  return {fmt::format("mamba2/h{}x{}/d{}x{}/", s.groups, s.heads / s.groups, s.head_dim, s.state_dim),
          4 * s.state_floats() + 3 * kWorkPerValue * s.channels(), make};
}

/// `slots` has the same number for each sequence, and `fed` moves on.
Batch batch_of(Rig& rig, const RowCounts& rows, RowCounts& fed, std::span<const int32_t> slots) {
  std::vector<int32_t> positions;
  std::vector<int32_t> starts{0};
  for (size_t s = 0; s < rows.size(); ++s) {
    for (int32_t i = 0; i < rows[s]; ++i) positions.push_back(fed[s]++);
    starts.push_back(starts.back() + rows[s]);
  }
  return {.positions = rig.ints(1, positions),
          .starts = rig.ints(1, starts),
          .single_rows = std::ranges::find_if(rows, [](int32_t count) { return count > 1; }) - rows.begin(),
          .state_slots = rig.ints(std::ssize(rows), slots)};
}

void run_schedule(Rig& rig, const RecurrentLayer& layer, const Schedule& schedule) {
  const auto sequences = static_cast<int32_t>(schedule.steps[0].size());
  const Tensor states = rig.output(f32, 2 * sequences, layer.state_floats);
  rig.place(schedule.placement);
  std::vector<int32_t> slots = rig.random().permutation(states.rows);
  RowCounts fed(sequences);
  for (size_t step = 0; step < schedule.steps.size(); ++step) {
    const RowCounts& rows = schedule.steps[step];
    std::vector<int32_t> columns;
    for (int32_t s = 0; s < sequences; ++s) {
      const int32_t from = slots[s];
      const int32_t other = slots[sequences + s];
      const bool goes_back = schedule.resumes == Resumes::before_its_last_row && rows[s] > 1;
      if (schedule.resumes == Resumes::in_another_slot) std::swap(slots[s], slots[sequences + s]);
      columns.insert(columns.end(), {from, goes_back ? other : slots[s]});
      if (schedule.resumes == Resumes::before_its_last_row) columns.insert(columns.end(), {goes_back ? from : -1, -1});
    }
    const Batch batch = batch_of(rig, rows, fed, columns);
    const Tensor y = rig.output(f32, batch.positions.cols, layer.outputs);
    rig.run(layer.op(rig.normal(f32, y.rows, layer.inputs), y, states, batch));
    rig.expect(fmt::format("y{}", step), y, kF32Tolerance);
  }
}

Case scheduled_case(const LayerSpec& spec, const Schedule& schedule) {
  std::string name = fmt::format("{}s{}/m", spec.name, schedule.steps[0].size());
  int64_t work = 0;
  for (const RowCounts& rows : schedule.steps) {
    name += fmt::format("{}{}", work > 0 ? "+" : "", rows.back());
    work += spec.work * std::accumulate(rows.begin(), rows.end(), 0);
  }
  name += "/" + tag(schedule.resumes == Resumes::in_another_slot, "moves") +
          tag(schedule.resumes == Resumes::before_its_last_row, "goes_back") + tag(schedule.placement);
  return {name, cost_of(work), [=](Rig& rig) { run_schedule(rig, spec.make(rig), schedule); }};
}

/// Neither op has a flag for it, so it must always hold.
void run_in_pieces(Rig& rig, const RecurrentLayer& layer) {
  constexpr int32_t kRows = 45;
  const Tensor inputs = rig.normal(f32, kRows, layer.inputs);
  const Tensor states = rig.output(f32, 1, layer.state_floats);
  const auto run = [&](const RowCounts& pieces) {
    const Tensor y = rig.output(f32, kRows, layer.outputs);
    RowCounts fed(1);
    for (const int32_t count : pieces) {
      const int32_t first = fed[0];
      rig.run(layer.op(inputs.row_range(first, count), y.row_range(first, count), states,
                       batch_of(rig, {count}, fed, std::array{0, 0})));
    }
    return y;
  };
  const Tensor whole = run({kRows});
  const Tensor cut = run({1, 3, 1, 39, 1});
  rig.expect("y", whole, kF32Tolerance);
  if (rig.is_dry()) return;
  const auto bits = [](float v) { return std::bit_cast<uint32_t>(v); };
  rig.require(std::ranges::equal(rig.read(whole), rig.read(cut), {}, bits, bits), "the pieces differ from the whole");
}

void run_bad_slot(Rig& rig, const RecurrentLayer& layer) {
  const Tensor y = rig.output(f32, 4, layer.outputs);
  RowCounts fed(2);
  rig.run_faulting(layer.op(rig.normal(f32, 4, layer.inputs), y, rig.output(f32, 2, layer.state_floats),
                            batch_of(rig, {1, 3}, fed, std::array{0, 2, 1, 1})));
  rig.expect("y", y.row_range(1, 3), kF32Tolerance);
}

}  // namespace

Case draw_mamba_case(Chooser& choose) {
  const int64_t groups = choose.size(2);
  const LayerSpec spec = choose.one_in(2)
                             ? conv_layer(4 * choose.size(200), choose.between(2, kMaxConvTaps), choose.one_in(2))
                             : scan_layer({groups * choose.size(2), 16 * choose.size(5), groups, 16 * choose.size(16)});
  Schedule schedule{.resumes = static_cast<Resumes>(choose.between(0, 2)), .placement = draw_placement(choose)};
  const int64_t most_rows = schedule.resumes == Resumes::before_its_last_row ? 16 : 70;
  schedule.steps.assign(3, RowCounts(choose.size(3)));
  for (RowCounts& rows : schedule.steps) {
    for (int32_t& count : rows) count = static_cast<int32_t>(choose.one_in(2) ? choose.size(most_rows) : 1);
  }
  return scheduled_case(spec, schedule);
}

void add_mamba_cases(std::vector<Case>& cases) {
  const std::vector<RowCounts> ragged{{1, 33, 2, 64}, {1, 1, 17, 2}, {1, 1, 1, 1}};
  const std::vector<RowCounts> guesses{{1, 4, 2}, {3, 1, 16}, {1, 1, 1}};
  for (const LayerSpec& spec : {conv_layer(72, 4, false), scan_layer({4, 32, 2, 16})}) {
    cases.push_back(scheduled_case(spec, {ragged}));
    cases.push_back(scheduled_case(spec, {ragged, Resumes::in_another_slot, Placement::misaligned}));
    cases.push_back(scheduled_case(spec, {guesses, Resumes::before_its_last_row}));
    cases.push_back({spec.name + "in_pieces/", Cost::tiny, [=](Rig& rig) { run_in_pieces(rig, spec.make(rig)); }});
    cases.push_back({spec.name + "bad_slot/", Cost::tiny, [=](Rig& rig) { run_bad_slot(rig, spec.make(rig)); }, true});
  }
  for (const LayerSpec& spec : {conv_layer(520, 3, true), conv_layer(36, 7, true), conv_layer(8, 16, false),
                                scan_layer({1, 80, 1, 48}), scan_layer({1, 64, 1, 128}), scan_layer({1, 32, 1, 256})}) {
    cases.push_back(scheduled_case(spec, {{{37}, {1}, {2}}}));
  }
  // Nemotron's 30B and 9B models.
  for (const LayerSpec& spec :
       {conv_layer(6144, 4, false), scan_layer({64, 64, 8, 128}), scan_layer({128, 80, 8, 128})}) {
    cases.push_back(scheduled_case(spec, {{{1, 90, 5}, {1, 1, 1}}}));
  }
  cases.push_back(scheduled_case(scan_layer({4, 64, 1, 128}), {{{4096}, {1}}}));
}

}  // namespace bitmill::selftest
