// Programs of dependent ops, run several times. These find missing waits and state left over from an earlier run.
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "base/sizes.h"
#include "selftest/cases/matmul_case.h"

namespace bitmill::selftest {
namespace {

using enum DType;

constexpr int kRuns = 3;
constexpr int64_t kVocab = 96;
constexpr KvLayout kLayout{2, 64};
constexpr int64_t kKvWidth = kLayout.heads * kLayout.head_dim;

void add_attention_block(Rig& rig, std::vector<Op>& ops, const Tensor& x, const Batch& batch) {
  const Tensor qkv = rig.output(f32, x.rows, x.cols + 2 * kKvWidth);
  const Tensor attended = rig.output(f32, x.rows, x.cols);
  const WeightView fused = rig.weights({{{"Q4_K", x.cols}, {"Q4_K", kKvWidth}, {"Q6_K", kKvWidth}}, x.cols});
  ops.emplace_back(Matmul{x, fused, qkv, rig.rms_scale(x.cols)});
  ops.emplace_back(Attention{.q = qkv.col_range(0, x.cols),
                             .k = qkv.col_range(x.cols, kKvWidth),
                             .v = qkv.col_range(x.cols + kKvWidth, kKvWidth),
                             .y = attended,
                             .cache = rig.cache(batch.page_table.rows * batch.page_table.cols, kLayout),
                             .batch = batch,
                             .scale = 0.125F,
                             .rotation = rig.rotation(kLayout.head_dim / 2)});
  ops.emplace_back(Matmul{.x = attended, .w = rig.weights({{{"Q4_K", x.cols}}, x.cols}), .y = x, .accumulate = true});
}

void add_mlp_block(Rig& rig, std::vector<Op>& ops, const Tensor& x, int64_t experts) {
  const int64_t slots = experts > 1 ? 2 : 1;
  Matmul up{.x = x,
            .w = rig.weights({{{"Q4_K", x.cols}}, x.cols, experts, true}),
            .y = rig.output(f32, x.rows * slots, x.cols),
            .norm = rig.rms_scale(x.cols),
            .activation = Activation::silu};
  Matmul down{.x = up.y, .w = rig.weights({{{"Q6_K", x.cols}}, x.cols, experts}), .y = x, .accumulate = true};
  if (experts > 1) {  // The router's logits are given: computed ones could tie within a device's rounding.
    const Route route{rig.normal(f32, x.rows, experts), rig.output(i32, x.rows, slots), rig.output(f32, x.rows, slots)};
    ops.emplace_back(route);
    up.expert_ids = down.expert_ids = route.ids;
    down.expert_mix = route.mix;
  }
  ops.insert(ops.end(), {up, down});
}

/// Steps of a one-layer model, in which each sequence advances by `chunk` tokens.
void model_steps(Rig& rig, int64_t sequences, int64_t chunk, int64_t width, int64_t experts) {
  const int64_t rows = sequences * chunk;
  std::vector<int32_t> starts;
  for (int64_t s = 0; s <= sequences; ++s) starts.push_back(static_cast<int32_t>(s * chunk));
  std::vector<int32_t> ids(rows);
  std::vector<int32_t> positions(rows);
  const int64_t pages = sequences * ceil_div(kRuns * chunk, kPageTokens);
  const Batch batch{rig.ints(1, positions), rig.ints(1, starts), rig.ints(sequences, rig.random().permutation(pages)),
                    chunk == 1 ? sequences : 0};
  const Embed embed{rig.weights({{{"Q6_K", kVocab}}, width}), rig.ints(1, ids), rig.output(f32, rows, width), 16};
  const Tensor logits = rig.output(f32, rows, kVocab);
  std::vector<Op> ops{embed};
  add_attention_block(rig, ops, embed.y, batch);
  add_mlp_block(rig, ops, embed.y, experts);
  ops.emplace_back(Matmul{embed.y, embed.table, logits, rig.rms_scale(width)});

  const std::unique_ptr<Program> program = rig.device().compile(std::move(ops));
  for (int run = 0; run < kRuns; ++run) {
    for (int64_t i = 0; i < rows; ++i) {
      ids[i] = rig.random().below(kVocab);
      positions[i] = static_cast<int32_t>(run * chunk + i % chunk);
    }
    rig.rewrite(embed.ids, ids);
    rig.rewrite(batch.positions, positions);
    program->run();
    rig.expect("logits", logits, model_tolerance(rig.arithmetic()));
  }
  const std::vector<float> before = rig.read(logits);
  program->run();
  rig.require(rig.read(logits) == before, "the same step gave other bits the second time");
}

/// A GPU routes few tokens within the matmuls, unless gate and up overwrite the logits.
void routed_mlp(Rig& rig, int64_t rows, bool has_groups, bool overwrites_logits) {
  constexpr int64_t kExperts = 16, kSlots = 3, kWidth = 64;
  const Tensor inner = rig.writable(rig.normal(f32, rows * kSlots, kWidth));
  Route route{overwrites_logits ? inner.row_range(0, rows).col_range(0, kExperts) : rig.normal(f32, rows, kExperts),
              rig.output(i32, rows, kSlots), rig.output(f32, rows, kSlots)};
  if (has_groups) {
    route.sigmoid = true;
    route.choice_bias = rig.normal(f32, 1, kExperts, 0.1F);
    route.groups = 4;
    route.chosen_groups = 2;
    route.shared_id = kExperts;
    route.shared_gated = false;
  }
  const Matmul up{.x = rig.normal(f32, rows, kWidth),
                  .w = rig.weights({{{"Q4_0", kWidth}}, kWidth, kExperts + 1, true}),
                  .y = inner,
                  .activation = Activation::silu,
                  .expert_ids = route.ids};
  const Matmul down{.x = inner,
                    .w = rig.weights({{{"Q8_0", 200}}, kWidth, kExperts + 1}),
                    .y = rig.output(f32, rows, 200),
                    .bias = rig.normal(f32, kExperts + 1, 200, 0.1F),
                    .expert_ids = route.ids,
                    .expert_mix = route.mix};
  rig.device().compile({route, up, down})->run();
  rig.expect("ids", route.ids, kExact);
  rig.expect("mix", route.mix, kF32Tolerance);
  rig.expect("y", down.y, std::sqrt(5) * matmul_tolerance(rig.arithmetic(), format_named("Q4_0"), f32, false));
}

/// So many pairs choose every expert, so each cached stack is fetched beside the matmul before it, into one of two
/// rooms.
void streamed_experts(Rig& rig, int64_t width) {
  constexpr int64_t kExperts = 3, kRows = 16 * kExperts, kStacks = 4;
  std::vector<int32_t> ids(kRows);
  for (int32_t& id : ids) id = rig.random().below(kExperts);
  Matmul op{.y = rig.normal(f32, kRows, width), .expert_ids = rig.ints(kRows, ids)};
  std::vector<std::unique_ptr<Weights>> stacks;
  std::vector<Op> ops;
  for (int64_t i = 0; i < kStacks; ++i) {
    op.w = {stacks.emplace_back(cached_weights(rig, {{{"Q8_0", width}}, width, kExperts}, 1)).get()};
    op.x = std::exchange(op.y, rig.output(f32, kRows, width));
    ops.emplace_back(op);
  }
  const auto program = rig.device().compile(std::move(ops));
  for (int run = 0; run < 2; ++run) program->run();
  rig.expect("y", op.y, std::sqrt(kStacks) * matmul_tolerance(rig.arithmetic(), format_named("Q8_0"), f32, false));
}

/// Each matmul reads the y of the one before, which a GPU then packs as it computes it. The rows are far outside f16's
/// range on both sides.
void matmuls_in_a_row(Rig& rig, int64_t rows, int64_t width, int64_t inner) {
  const auto uneven = [&](int64_t cols) {
    std::vector<float> values = rig.random().normals(rows * cols, 1);
    for (int64_t i = 0; i < rows * cols; ++i) values[i] *= std::array{1e6F, 1e-6F, 1.0F, 0.0F}[i / cols % 4];
    return rig.floats(f32, rows, values);
  };
  const Matmul widen{uneven(width), rig.weights({{{"Q8_0", inner}}, width}), rig.output(f32, rows, inner)};
  const Matmul add{
      .x = widen.y, .w = rig.weights({{{"Q8_0", width}}, inner}), .y = rig.writable(uneven(width)), .accumulate = true};
  const Matmul gated{.x = add.y,
                     .w = rig.weights({{{"Q4_0", inner}}, width, 1, true}),
                     .y = rig.output(f32, rows, inner),
                     .norm = rig.rms_scale(width),
                     .activation = Activation::silu};
  const Matmul last{.x = gated.y,
                    .w = rig.weights({{{"Q4_K", 48}, {"Q6_K", 16}}, inner}),
                    .y = rig.output(f32, rows, 64),
                    .bias = rig.normal(f32, 1, 64, 0.1F)};
  rig.device().compile({widen, add, gated, last})->run();
  // Independent errors add as squares, and a product has those of both its factors.
  const double each = matmul_tolerance(rig.arithmetic(), format_named("Q8_0"), f32, false);
  rig.expect("widened", widen.y, each);
  rig.expect("added", add.y, std::sqrt(2) * each);
  rig.expect("gated", gated.y, std::sqrt(6) * each);
  rig.expect("last", last.y, std::sqrt(7) * each);
}

/// As attention's gate, which a GPU packs for the matmul after it.
void gate_before_matmul(Rig& rig, int64_t rows, int64_t width) {
  const Tensor x = rig.writable(rig.normal(f32, rows, width, 1e6F));
  const Elementwise gate{.a = rig.normal(f32, rows, width), .b = x, .y = x, .activation = Activation::sigmoid};
  const Matmul project{x, rig.weights({{{"Q8_0", 40}}, width}), rig.output(f32, rows, 40)};
  rig.device().compile({gate, project})->run();
  rig.expect("x", x, kF32Tolerance);
  rig.expect("y", project.y, matmul_tolerance(rig.arithmetic(), format_named("Q8_0"), f32, false));
}

/// Each op overwrites what the one before it reads, and the runs follow each other with no wait.
void ping_pong(Rig& rig, int64_t rows) {
  constexpr int64_t kWidth = 96;
  const Tensor a = rig.writable(rig.normal(f32, rows, kWidth));
  const Tensor b = rig.output(f32, rows, kWidth);
  const WeightView w = rig.weights({{{"F32", kWidth}}, kWidth});
  const Tensor order = rig.ints(1, rig.random().permutation(rows));
  const auto program = rig.device().compile({
      Matmul{a, w, b},
      Norm{.x = b, .y = a, .centered = true},
      GatherRows{a, order, b},
      Elementwise{.a = b, .c = a, .y = a, .scale = 0.5F},
      Rope{a, b, order, kWidth, rig.rotation(kWidth / 2)},
      Matmul{.x = b, .w = w, .y = a, .accumulate = true},
  });
  for (int run = 0; run < kRuns; ++run) program->run();
  rig.expect("a", a, kRuns * kF32Tolerance);
}

/// Each run looks up the tokens that the last one chose, and the host follows one run behind.
void feedback(Rig& rig) {
  const Tensor tokens = rig.writable(rig.ints(1, std::array{3, 50}));
  const Embed embed{.table = rig.weights({{{"F32", kVocab}}, kVocab}),
                    .ids = rig.ints(1, std::array{-2, -1}),
                    .y = rig.output(f32, 2, kVocab),
                    .earlier = tokens};
  const auto program = rig.device().compile({embed, Sample{embed.y, tokens}});
  std::vector<int32_t> seen(2 * size_t{kRuns});
  const int64_t bytes = tokens.cols * size_of(i32);
  const auto readback = rig.device().make_readback(bytes);
  program->run();
  for (size_t at = 0; at < seen.size(); at += 2) {
    readback->start(tokens.data, bytes);
    program->run();
    if (!rig.is_dry()) std::memcpy(&seen[at], readback->wait().data(), bytes);
  }
  rig.expect("tokens", rig.ints(1, seen), kExact);
}

/// A copy comes after the op that writes its source, and before the one that reads its target.
void copy_between_ops(Rig& rig) {
  const Tensor first = rig.output(f32, 3, 100);
  const Tensor second = rig.output(f32, 3, 100);
  rig.run(Elementwise{.a = rig.normal(f32, 3, 100), .y = first, .scale = 2});
  rig.device().copy(second.data, first.data, first.rows * first.cols * size_of(f32));
  rig.run(Elementwise{.a = second, .y = first, .scale = 2});
  rig.expect("y", first, kExact);
}

}  // namespace

void add_chain_cases(std::vector<Case>& cases) {
  const auto add_model = [&](int64_t sequences, int64_t chunk, int64_t width, int64_t experts, Cost cost) {
    cases.push_back({fmt::format("chain/model/s{}/m{}/d{}/", sequences, chunk, width) + tag(experts > 1, "experts"),
                     cost, [=](Rig& rig) { model_steps(rig, sequences, chunk, width, experts); }, true});
  };
  add_model(1, 1, 256, 1, Cost::tiny);
  add_model(1, 1, 256, 4, Cost::tiny);
  add_model(2, 1, 256, 40, Cost::tiny);
  add_model(3, 1, 256, 4, Cost::tiny);
  add_model(5, 1, 256, 1, Cost::tiny);
  add_model(11, 1, 256, 4, Cost::tiny);
  add_model(1, 35, 256, 1, Cost::tiny);
  add_model(2, 40, 256, 4, Cost::ordinary);
  add_model(1, 1, 2048, 1, Cost::huge);
  add_model(1, 1, 1024, 128, Cost::huge);
  add_model(8, 1, 2048, 1, Cost::huge);
  add_model(32, 1, 2048, 1, Cost::huge);
  add_model(128, 1, 1024, 32, Cost::huge);
  add_model(1, 300, 1024, 8, Cost::huge);
  const auto add_routed = [&](int64_t rows, bool groups, bool overwrites) {
    cases.push_back({"chain/routed/" + tag("m", rows) + tag(groups, "groups") + tag(overwrites, "overwrites"),
                     Cost::tiny, [=](Rig& rig) { routed_mlp(rig, rows, groups, overwrites); }, true});
  };
  for (const int64_t rows : {1, 4, 9}) add_routed(rows, true, false);
  add_routed(1, false, false);
  add_routed(3, false, true);
  const auto add_matmuls = [&](int64_t rows, int64_t width, int64_t inner) {
    cases.push_back({fmt::format("chain/matmuls/m{}/d{}/", rows, width), cost_of(4 * rows * width * inner),
                     [=](Rig& rig) { matmuls_in_a_row(rig, rows, width, inner); }, true});
  };
  for (const int64_t rows : {3, 8, 13}) add_matmuls(rows, 128, 2048);
  for (const int64_t rows : {7, 32, 100}) add_matmuls(rows, 2560, 5120);
  for (const int64_t width : {64, 768}) {
    cases.push_back(
        {"chain/gate/" + tag("d", width), Cost::tiny, [=](Rig& rig) { gate_before_matmul(rig, 3, width); }, true});
  }
  for (const int64_t rows : {2, 40}) {
    cases.push_back({"chain/ping_pong/" + tag("m", rows), Cost::tiny, [=](Rig& rig) { ping_pong(rig, rows); }, true});
  }
  for (const int64_t width : {32, 1024}) {
    cases.push_back({"chain/cached/" + tag("d", width), cost_of(1000 * width * width),
                     [=](Rig& rig) { streamed_experts(rig, width); }, true});
  }
  cases.push_back({"chain/feedback/", Cost::tiny, feedback, true});
  cases.push_back({"chain/copy/", Cost::tiny, copy_between_ops, true});
}

}  // namespace bitmill::selftest
