// The hot NVIDIA kernels stay within a budget of instructions and of shared-memory bank conflicts, so that a change
// which would slow them shows without a GPU. Each budget is about 5% above the count that the published speeds had.
#include <gtest/gtest.h>

#include <cstdio>
#include <numeric>

#include "backends/sim/sim_device.h"
#include "base/sizes.h"
#include "ops/issued.h"
#include "selftest/rig.h"

namespace bitmill::selftest {
namespace {

using enum DType;
using gpu::checker::LaunchCounts;

struct Budget {
  std::string kernel;
  double instructions = 0;  // of one lane, for each unit of work
  double conflicts = 0;     // extra passes, for each thousand units
};

void expect_within(const std::vector<Budget>& budgets, int64_t units, const std::function<Op(Rig&)>& make) {
  std::map<std::string, LaunchCounts> launches;
  const auto device = make_sim_device({.observer = [&](const LaunchCounts& c) { launches[c.kernel] = c; }});
  Rig rig(*device, Rig::Role::tested, 1);
  rig.run(make(rig));
  for (const Budget& budget : budgets) {
    ASSERT_TRUE(launches.contains(budget.kernel)) << budget.kernel;
    const LaunchCounts& counts = launches[budget.kernel];
    const double instructions = static_cast<double>(issued(counts)) * gpu::kWarpSize / static_cast<double>(units);
    const double conflicts = static_cast<double>(counts.bank_conflicts) * 1000 / static_cast<double>(units);
    std::printf("%-24s %8.3f instructions %8.3f conflicts\n", budget.kernel.c_str(), instructions, conflicts);
    EXPECT_LE(instructions, budget.instructions) << budget.kernel;
    EXPECT_LE(conflicts, budget.conflicts) << budget.kernel;
  }
}

/// The unit is a weight.
void expect_matmul(const std::string& format, int64_t rows, const Budget& budget) {
  SCOPED_TRACE(format);
  constexpr int64_t kOutputs = 384;
  const int64_t cols = rows > 32 ? 1024 : 4096;
  expect_within({budget}, kOutputs * cols, [&](Rig& rig) {
    return Matmul{rig.normal(f32, rows, cols), rig.weights({{{format, kOutputs}}, cols}),
                  rig.output(f32, rows, kOutputs)};
  });
}

Batch one_sequence(Rig& rig, int32_t depth, int32_t rows) {
  std::vector<int32_t> positions(rows);
  std::iota(positions.begin(), positions.end(), depth);
  return {rig.ints(1, positions), rig.ints(1, std::array{0, rows}),
          rig.ints(1, rig.random().permutation(ceil_div<int64_t>(depth + rows, kPageTokens))), rows == 1 ? 1 : 0,
          rig.ints(1, std::array{0, 0})};
}

/// The unit is an element of a key, for each row.
void expect_attention(int32_t depth, int32_t rows, const Budget& budget) {
  constexpr int64_t kDim = 128, kGroup = 4;
  expect_within({budget}, kDim * rows * (depth + rows), [&](Rig& rig) {
    const Batch earlier = one_sequence(rig, 0, depth + rows);
    const KvCache cache = rig.cache(earlier.page_table.cols, {1, kDim});
    const Tensor kv = rig.normal(f32, depth + rows, kDim);
    rig.run(Attention{.k = kv, .v = kv, .cache = cache, .batch = earlier});
    return Attention{.q = rig.normal(f32, rows, kGroup * kDim),
                     .y = rig.output(f32, rows, kGroup * kDim),
                     .cache = cache,
                     .batch = one_sequence(rig, depth, rows)};
  });
}

/// The unit is an element of the state, for each row.
void expect_delta_net(int32_t rows, const std::vector<Budget>& budgets) {
  constexpr DeltaShape kShape{1, 1, 128, 128, 4};
  expect_within(budgets, rows * kShape.key_dim * kShape.value_dim, [&](Rig& rig) {
    return DeltaNet{.qkv = rig.normal(f32, rows, kShape.channels()),
                    .gate = rig.normal(f32, rows, kShape.value_dim),
                    .strength = rig.normal(f32, rows, 1),
                    .decay = rig.normal(f32, rows, 1),
                    .y = rig.output(f32, rows, kShape.value_dim),
                    .shape = kShape,
                    .filter = rig.normal(f32, kShape.channels(), kShape.taps),
                    .decay_rate = rig.floats(f32, 1, std::array{-0.1F}),
                    .decay_bias = rig.normal(f32, 1, 1),
                    .norm = rig.rms_scale(kShape.value_dim),
                    .states = rig.output(f32, 1, kShape.state_floats()),
                    .batch = one_sequence(rig, 0, rows)};
  });
}

TEST(Budget, MatmulOfOneRow) {
  expect_matmul("Q4_K", 1, {"streaming_matmul", 1.73, 0.07});
  expect_matmul("Q6_K", 1, {"streaming_matmul", 2.56, 0.07});
  expect_matmul("Q8_0", 1, {"streaming_matmul", 1.6, 0.2});
  expect_matmul("NVFP4", 1, {"streaming_matmul", 2.67, 0.07});
  expect_matmul("IQ3_S", 1, {"streaming_matmul", 3.89, 8.3});
  expect_matmul("IQ2_XXS", 1, {"streaming_matmul", 2.79, 0.07});
  expect_matmul("mlx-4-g64-bf16", 1, {"streaming_matmul", 1.36, 0.07});
}

// With 4-bit codes, the tiled count has a mask and an or for each pair of weights, which ptxas makes one instruction.
TEST(Budget, MatmulOfABatch) {
  expect_matmul("Q4_K", 8, {"batch_matmul", 2.49, 0});
  expect_matmul("Q6_K", 8, {"batch_matmul", 3.43, 0});
  expect_matmul("BF16", 8, {"batch_matmul", 3.77, 0});  // which row scales would exceed
  expect_matmul("Q4_K", 32, {"tiled_matmul", 3.8, 0});
}

TEST(Budget, MatmulOfAPrompt) {
  expect_matmul("Q4_K", 256, {"tiled_matmul", 5.77, 0});
  expect_matmul("Q6_K", 256, {"tiled_matmul", 6.5, 0});
}

TEST(Budget, Attention) {
  expect_attention(4095, 1, {"decode_attention", 4.77, 0});
  expect_attention(480, 32, {"flash_attention_wgmma", 0.33, 0});
}

TEST(Budget, DeltaNet) {
  expect_delta_net(1, {{"recurrent_delta", 11.5, 0}});
  expect_delta_net(128, {{"prepare_chunks", 0.72, 0.07}, {"scan_chunks", 0.53, 0}});
}

}  // namespace
}  // namespace bitmill::selftest
