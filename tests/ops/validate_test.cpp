// A wrong op is an error before anything is launched, even the right op that comes before it.
#include <cmath>

#include "backends/ref/ref_device.h"
#include "ops/on_device.h"
#include "ops/operands.h"
#include "selftest/rig.h"

namespace bitmill::selftest {
namespace {

using enum DType;

class Refused : public OnDevice {
 protected:
  Rig& rig() { return rig_ ? *rig_ : rig_.emplace(device(), Rig::Role::tested, 0); }
  Tensor in(int64_t rows, int64_t cols, DType type = f32) {
    return type == i32 ? rig().ints(rows, std::vector<int32_t>(rows * cols)) : rig().normal(type, rows, cols);
  }
  Tensor out(int64_t rows, int64_t cols, DType type = f32) { return rig().output(type, rows, cols); }

  /// `right` runs. After each change to it, the error has the words that go with that change.
  template <class T>
  void expect_errors(const T& right, const std::vector<std::pair<std::string, std::function<void(T&)>>>& changes) {
    rig().run(right);
    const Elementwise before{.a = in(1, 1), .y = out(1, 1)};
    for (const auto& [words, change] : changes) {
      T wrong = right;
      change(wrong);
      const std::vector<Op> ops{before, wrong};
      expect_error(words, [&] { device().run(ops, {}); });
      expect_error(words, [&] { device().compile(ops); });
    }
    EXPECT_TRUE(std::isnan(rig().read(before.y)[0]));
    rig().finish();
  }

  static void expect_error(const std::string& words, const std::function<void()>& action) {
    try {
      action();
      ADD_FAILURE() << "no error with: " << words;
    } catch (const Error& error) {
      EXPECT_EQ(error.kind(), ErrorKind::invalid_argument) << error.what();
      EXPECT_NE(std::string(error.what()).find(words), std::string::npos) << error.what() << " lacks: " << words;
    }
  }

 private:
  std::optional<Rig> rig_;
};
INSTANTIATE_TEST_SUITE_P(On, Refused, testing::Values("ref", "cpu", "sim", "cuda"), OnDevice::label);

#define CHANGE(words, ...) {words, [&](auto& op) { __VA_ARGS__; }}

TEST_P(Refused, LowRanks) {
  const LowRank right{in(3, 10), in(3, 16), in(8, 10), in(1, 3, i32), out(3, 10), 4, {4, 10}};
  expect_errors(right, {
                           CHANGE("low_rank: rank is 0", op.rank = 0),
                           CHANGE("rank is 12", op.rank = 12),
                           CHANGE("a column for each row of expansion", op.reduced.cols = 12),
                           CHANGE("part_ends must rise to the 10", op.part_ends = {4, 9}),
                           CHANGE("part_ends must rise", op.part_ends = {10, 10}),
                           CHANGE("y is [3, 10], and must be [3, 5]", op.gated = true),
                           CHANGE("y overlaps sums", op.y = op.sums),
                       });
}

TEST_P(Refused, Matmuls) {
  const std::unique_ptr<Device> other = make_ref_device();
  Rig elsewhere(*other, Rig::Role::tested, 0);
  const Matmul right{in(3, 64), rig().weights({{{"Q4_0", 16}}, 64}), out(3, 16)};
  expect_errors(right,
                {
                    CHANGE("matmul: x is [3, 32], and must be [any, 64]", op.x.cols = 32),
                    CHANGE("y is [2, 16], and must be [3, 16]", op.y.rows = 2),
                    CHANGE("x is i32, and must be f32, f16 or bf16", op.x.dtype = i32),
                    CHANGE("y is of an unknown type", op.y.dtype = DType{9}),
                    CHANGE("x has the empty shape [-1, 64]", op.x.rows = -1),
                    CHANGE("x has a row stride of 63", op.x.stride = 63),
                    CHANGE("x is too large", op.x.stride = INT64_MAX),
                    CHANGE("x is missing", op.x = {}),
                    CHANGE("x is not aligned to 4 bytes", op.x.data = static_cast<char*>(op.x.data) + 2),
                    CHANGE("y overlaps x", op.y = op.x.col_range(48, 16)),
                    CHANGE("w is missing", op.w = {}),
                    CHANGE("w has 1 experts, and no expert 1", op.w.expert = 1),
                    CHANGE("w belongs to another device", op.w = elsewhere.weights({{{"Q4_0", 16}}, 64})),
                    CHANGE("bias is [1, 15]", op.bias = in(1, 15)),
                    CHANGE("bias is f16, and must be f32", op.bias = in(1, 16, f16)),
                    CHANGE("gated weights", op.bias = in(1, 16), op.w = rig().weights({{{"Q4_0", 16}}, 64, 1, true})),
                    CHANGE("norm is [1, 16]", op.norm = {in(1, 16)}),
                    CHANGE("the eps of norm is -1", op.norm = {in(1, 64), -1}),
                    CHANGE("activation 10 is unknown", op.activation = Activation{10}),
                    CHANGE("must be f32 to accumulate", op.accumulate = true, op.y.dtype = f16),
                    CHANGE("expert_mix needs expert_ids", op.expert_mix = in(3, 1)),
                    CHANGE("expert_ids is f32", op.expert_ids = in(3, 1)),
                    CHANGE("x has 3 rows, and must have 2", op.expert_ids = in(2, 2, i32)),
                    CHANGE("y is [3, 16], and must be [6, 16]", op.expert_ids = in(3, 2, i32)),
                    CHANGE("expert_mix is [3, 1]", op.expert_ids = in(3, 2, i32), op.expert_mix = in(3, 1)),
                    CHANGE("bias is [1, 16], and must be [2, 16]", op.expert_ids = in(3, 1, i32), op.bias = in(1, 16),
                           op.w = rig().weights({{{"Q4_0", 16}}, 64, 2})),
                    CHANGE("up_bias and clamp need gated weights", op.clamp = {7, 1}),
                });
}

TEST_P(Refused, Lookups) {
  expect_errors(Embed{rig().weights({{{"Q8_0", 16}}, 32}), in(1, 2, i32), out(2, 32)},
                {
                    CHANGE("embed: ids is f32", op.ids.dtype = f32),
                    CHANGE("y is [2, 32], and must be [16, 32]", op.ids = {}),
                    CHANGE("table has 2 parts", op.table = rig().weights({{{"Q8_0", 16}, {"F16", 16}}, 32})),
                });
  expect_errors(GatherRows{in(4, 8), in(1, 2, i32), out(2, 8)}, {CHANGE("gather_rows: y is [2, 7]", op.y.cols = 7)});
}

TEST_P(Refused, MambaOps) {
  const Batch batch{.positions = rig().ints(1, std::vector{0, 1, 2}),
                    .starts = rig().ints(1, std::vector{0, 3}),
                    .state_slots = in(1, 2, i32)};
  expect_errors(ShortConv{.x = in(3, 8), .y = out(3, 8), .filter = in(3, 8), .states = out(2, 16), .batch = batch},
                {
                    CHANGE("short_conv: x has 6 columns", op.x.cols = 6),
                    CHANGE("filter has 17 taps", op.filter = in(17, 8)),
                    CHANGE("states is [2, 8], and must be", op.states = out(2, 8)),
                    CHANGE("state_slots has one column", op.batch.state_slots = in(1, 1, i32)),
                });
  expect_errors(Mamba2{in(3, 64),
                       in(3, 32),
                       in(3, 2),
                       out(3, 32),
                       {2, 16, 1, 16},
                       in(1, 2),
                       in(1, 2),
                       in(1, 2),
                       {in(1, 32)},
                       out(1, 512),
                       batch},
                {
                    CHANGE("mamba2: there are 2 heads", op.shape.groups = 3),
                    CHANGE("head_dim is 24", op.shape.head_dim = 24),
                    CHANGE("state_dim is 272", op.shape.state_dim = 272),
                    CHANGE("norm is missing", op.norm = {}),
                });
}

TEST_P(Refused, RowOps) {
  const Tensor x = in(4, 8), y = out(4, 8);
  expect_errors(Elementwise{.a = x, .y = y},
                {
                    CHANGE("elementwise: b is [2, 8]", op.b = in(2, 8)),
                    CHANGE("a_repeat is 4", op.a_repeat = 4),
                    CHANGE("y overlaps c without being the very same view", op.c = y.row_range(1, 1)),
                });
  expect_errors(Norm{x, y}, {
                                CHANGE("norm: weight is [1, 9]", op.weight = in(1, 9)),
                                CHANGE("addend_scale needs an addend", op.addend_scale = in(1, 8)),
                                CHANGE("y overlaps sum", op.sum = y),
                                CHANGE("is nan", op.eps = NAN),
                            });
  expect_errors(Softmax{x, y}, {CHANGE("softmax: y is [3, 8]", op.y.rows = 3)});
  expect_errors(Sample{x, out(1, 4, i32)}, {CHANGE("sample: tokens is f32", op.tokens.dtype = f32),
                                            CHANGE("sample: mask is [4, 2]", op.mask = out(4, 2, i32))});
  expect_errors(Route{x, out(4, 2, i32), out(4, 2)}, {
    CHANGE("route: logits is f16", op.logits.dtype = f16),
        CHANGE("1025 experts, more than 1024", op.logits = in(4, 1025)),
        CHANGE("asks for 9 experts of only 8", op.ids = out(4, 9, i32)),
        CHANGE("asks for 33 experts, more than 32", op.ids = out(4, 33, i32)),
        CHANGE("route: scales is [1, 7]", op.scales = in(1, 7)),
        CHANGE("choice_bias and groups need sigmoid", op.choice_bias = in(1, 8)),
        CHANGE("there are 3 groups", op.sigmoid = true, op.groups = 3),
        CHANGE("5 of 4 groups cannot give 2 experts", op.sigmoid = true, op.groups = 4, op.chosen_groups = 5),
        CHANGE("the shared expert alone", op.shared_id = 7; op.ids.cols = 1),
  });
  expect_errors(Rope{x, y, in(1, 4, i32), 4, rig().rotation(2)},
                {
                    CHANGE("rope: x has 8 columns, which are not whole heads of 3", op.head_dim = 3),
                    CHANGE("not whole heads of 0", op.head_dim = 0),
                    CHANGE("3 pairs, too many for heads of 4", op.rotation = rig().rotation(3)),
                });
}

TEST_P(Refused, DeltaNets) {
  const DeltaShape shape{1, 2, 16, 16, 4};
  const Batch batch{
      .positions = in(1, 1, i32), .starts = rig().ints(1, std::array{0, 1}), .state_slots = in(1, 2, i32)};
  expect_errors(DeltaNet{in(1, 64), in(1, 32), in(1, 2), in(1, 2), out(1, 32), shape, in(64, 4), in(1, 2), in(1, 2),
                         rig().rms_scale(16), false, out(1, shape.state_floats()), batch},
                {
                    CHANGE("delta_net: a head has 24 elements", op.shape.key_dim = 24),
                    CHANGE("multiple of the 3 key heads", op.shape.key_heads = 3),
                    CHANGE("has 9 taps", op.shape.taps = 9),
                    CHANGE("qkv is [1, 48]", op.qkv.cols = 48),
                    CHANGE("norm is missing", op.norm = {}),
                    CHANGE("state_slots is missing", op.batch.state_slots = {}),
                    CHANGE("state_slots has one column", op.batch.state_slots.cols = 1),
                    CHANGE("states is [1, 16]", op.states.cols = 16),
                    CHANGE("y overlaps gate", op.y = op.gate),
                });
}

TEST_P(Refused, AcceptsAndPatches) {
  expect_errors(Accept{.draws = in(2, 3, i32), .guesses = in(3, 2, i32), .accepted = out(1, 2, i32)},
                {
                    CHANGE("guesses is [2, 2], and must be [3, 2]", op.guesses.rows = 2),
                    CHANGE("ends is [1, 4]", op.ends = in(1, 4, i32)),
                    CHANGE("assumed is [1, 3]", op.assumed = in(1, 3, i32)),
                    CHANGE("accepted overlaps guesses", op.accepted = op.guesses.row_range(0, 1)),
                });
  expect_errors(Patch{rig().ints(1, std::array{0, 0, 5}), rig().ints(1, std::array{0}), out(1, 2, i32)},
                {
                    CHANGE("patch: patches has 2 columns", op.patches.cols = 2),
                    CHANGE("words overlaps choices", op.words = op.choices),
                });
}

TEST_P(Refused, Attentions) {
  const Batch batch{in(1, 1, i32), rig().ints(1, std::array{0, 1}), in(1, 1, i32)};
  expect_errors(Attention{in(1, 64), in(1, 32), in(1, 32), out(1, 64), rig().cache(1, {2, 16}), batch}, {
    CHANGE("attention: head_dim is 24", op.cache.layout.head_dim = 24),
        CHANGE("there are 0 KV heads", op.cache.layout.heads = 0), CHANGE("cache is missing", op.cache.data = nullptr),
        CHANGE("not whole groups for 2 KV heads of 16", op.q.cols = 48), CHANGE("v is missing", op.v = {}),
        CHANGE("starts is [1, 1], and must be [1, 2]", op.batch.starts.cols = 1),
        CHANGE("window is -1", op.variant.window = -1), CHANGE("two_sided needs a window", op.variant.two_sided = true),
        CHANGE("relative_bias has 2 columns", op.variant.relative_bias = in(4, 2)),
        CHANGE("sinks is [1, 2], and must be [1, 4]", op.variant.sinks = in(1, 2)),
        CHANGE("rotary_positions is [1, 2], and must be [any, 1]", op.batch.rotary_positions = in(1, 2, i32)),
        CHANGE("rotary_axes need a rotation and rotary_positions", op.rotary_axes = in(1, 2, i32)),
        CHANGE("scale is inf", op.scale = INFINITY), CHANGE("y overlaps q", op.y = op.q),
        CHANGE("q_rotary needs a latent cache", op.q_rotary = in(4, 32)),
        CHANGE("blocks have 3 keys", op.variant.blocks.chosen = in(1, 2, i32); op.variant.blocks.size = 3),
  });
}

TEST_P(Refused, LatentsBlocksAndStreams) {
  const Batch batch{in(1, 1, i32), rig().ints(1, std::array{0, 1}), in(1, 1, i32)};
  expect_errors(Attention{.q = in(1, 64),
                          .k = in(1, 64),
                          .y = out(1, 64),
                          .cache = rig().cache(1, {1, 64, KvType::f16, 32}),
                          .batch = batch,
                          .rotation = rig().rotation(16),
                          .q_rotary = in(2, 32)},
                {
                    CHANGE("a latent cache must be one head in f16", op.cache.layout.type = KvType::int8),
                    CHANGE("a latent cache takes no v", op.v = in(1, 32)),
                    CHANGE("must turn all 32 elements", op.rotation.frequencies.cols = 8),
                    CHANGE("q_rotary is [1, 32], and must be [2, 32]", op.q_rotary.rows = 1),
                });
  expect_errors(HeadMatmul{in(2, 32), rig().weights({{{"Q8_0", 16}}, 32, 2}), out(2, 16)},
                {CHANGE("not whole tokens of 2 heads", op.x.rows = 1)});
  expect_errors(ChooseBlocks{in(1, 64),
                             in(1, 32),
                             {out(1, 2, i32), 4},
                             rig().cache(1, {1, 32, KvType::f16, 32}),
                             batch,
                             rig().rms_scale(32),
                             rig().rms_scale(32),
                             rig().rotation(8)},
                {
                    CHANGE("cache must be all latent", op.cache.layout.latent = 0),
                    CHANGE("up to 16 heads of 32", op.q.cols = 48),
                    CHANGE("a norm is missing", op.k_norm = {}),
                });
  expect_errors(NormStreams{in(1, 8), out(1, 8), rig().rms_scale(8), 2}, {CHANGE("not whole streams", op.streams = 3)});
  expect_errors(MixStreams{in(1, 8), in(1, 8), out(1, 4)}, {CHANGE("not whole streams", op.y.cols = 3)});
  expect_errors(WriteStreams{in(1, 4), in(1, 2), out(1, 8)}, {CHANGE("must be [1, 4]", op.gates.cols = 1)});
  expect_errors(MatchStreams{in(1, 8), in(1, 8), out(1, 4)}, {CHANGE("not whole streams", op.y.cols = 3)});
}

TEST_P(Refused, WeightsThatDoNotFitTogether) {
  const RandomMatrix q8(format_named("Q8_0"), 16, 96, 1, rig().random());
  const Matrix& matrix = q8.matrix();
  const Matrix ragged{&format_named("mlx-4-g64-f16"), 16, 96};
  for (const auto make : {&Device::prepare, &Device::borrow}) {
    expect_error("K = 96 is not a multiple of 64", [&] { (device().*make)({{ragged}}); });
    expect_error("3 matrices cannot make 2 experts", [&] { (device().*make)({{matrix, matrix, matrix}, 2}); });
    expect_error("8 rows of Q8_0 where 16", [&] { (device().*make)({{matrix, matrix.row_range(0, 8)}, 2}); });
    expect_error("gate and up are two parts, not 1", [&] { (device().*make)({{matrix}, 1, true}); });
  }
}

TEST(Overlap, AgreesWithCountingTheElements) {
  std::array<float, 64> memory{};
  Random random(0);
  for (int trial = 0; trial < 5000; ++trial) {
    std::array<Tensor, 2> views;
    std::array<uint64_t, 2> elements{};
    for (const int i : {0, 1}) {
      const int first = random.below(24), rows = 1 + random.below(4), cols = 1 + random.below(4);
      views[i] = {&memory[first], f32, rows, cols, cols + random.below(6)};
      for (int row = 0; row < rows; ++row)
        elements[i] |= ((uint64_t{1} << cols) - 1) << (first + row * views[i].stride);
    }
    ASSERT_EQ(overlap(views[0], views[1]), (elements[0] & elements[1]) != 0) << trial;
  }
}

}  // namespace
}  // namespace bitmill::selftest
