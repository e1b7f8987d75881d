// Every launch configuration gives the same result, whichever of them the selection would have picked.
#include "backends/gpu/gpu_device.h"
#include "backends/gpu/launcher.h"
#include "backends/sim/sim_device.h"
#include "gpu/kernels/matmul/pack.h"
#include "gpu/kernels/matmul/tiled.h"
#include "ops/altered_device.h"
#include "ops/expect_cases.h"
#include "ops/ops.h"
#include "selftest/cases/matmul_case.h"

namespace bitmill::selftest {
namespace {

using Configurations = testing::TestWithParam<std::string>;
INSTANTIATE_TEST_SUITE_P(Sim, Configurations, testing::Values("hopper", "rtx"),
                         [](const auto& one) { return one.param; });

// The number of SMs decides how rows, K and contexts are split. Each chip also schedules its warps differently.
TEST_P(Configurations, ChipsOfAnySize) {
  for (const int sm_count : {1, 132}) {
    const auto device = make_sim_device({.profile = GetParam(), .seed = uint64_t(sm_count), .sm_count = sm_count});
    SCOPED_TRACE(sm_count);
    expect_pass(*device, draw_cases(sm_count == 1 ? 100 : 25, sm_count, Cost::tiny));
    for (const char* filter : {"/k4096/", "/at600/", "sample/argmax/m1/", "chain/ping_pong/m2/"}) {
      expect_cases_pass(*device, Cost::tiny, filter);
    }
  }
}

TEST_P(Configurations, EveryShapeOfTheTiledMatmul) {
  std::unique_ptr<gpu::Runtime> owned = make_sim_runtime({.profile = GetParam()});
  gpu::Runtime& runtime = *owned;
  const std::unique_ptr<Device> sim = gpu::make_gpu_device(std::move(owned));
  gpu::Launcher launcher(runtime);
  gpu::TiledShape shape;
  gpu::ir::MmaKind kind{};
  AlteredDevice device(*sim, [&](const Op& any) {
    const auto& op = std::get<Matmul>(any);
    const std::vector<gpu::Segment>& segments = gpu::segments_of(op.w);
    gpu::Plan plan = launcher.new_plan();
    const gpu::PackFormat format{.form = gpu::PackedForm::blocks,
                                 .cols = static_cast<int>(op.x.cols),
                                 .tile_cols = segments[0].tiles->cols(),
                                 .block_tokens = shape.block_tokens,
                                 .kind = kind};
    const gpu::Packed packed(format, {}, op.x.rows, plan);
    lower_pack(gpu::Rows(op.x), packed, plan);
    lower_tiled(op, segments, packed, shape, {}, plan);
    launcher.run(plan, {});
  });

  const auto try_every_shape = [&](const char* name, int64_t cols, Inputs inputs) {
    const Format& format = format_named(name);
    const gpu::Segment any{{&format, 16, cols}, gpu::TileLayout(format, cols)};
    for (const gpu::TiledShape& offered : gpu::tiled_shapes({&any, 1}, kind, runtime.target())) {
      const gpu::WarpGrid& grid = offered.grid;
      for (const int splits : {1, grid.depth == 1 ? 3 : 2}) {
        shape = offered;
        shape.splits = splits;
        SCOPED_TRACE(fmt::format("{} tokens, {} tiles a warp, {} x {} x {} warps, {} splits", shape.block_tokens,
                                 grid.tiles, grid.rows, grid.depth, grid.tokens, splits));
        const int64_t outputs = grid.job_tiles() * gpu::kTileRows + 5;
        expect_pass(
            device,
            std::array{matmul_case({{name, shape.block_tokens + 3, outputs, cols}, {.bias = true, .inputs = inputs}})});
      }
    }
  };
  try_every_shape("Q4_K", 1024, Inputs::normal);
  if (!runtime.target().is_hopper()) return;
  kind = gpu::ir::MmaKind::e4m3;
  try_every_shape("FP8-A8", 384, Inputs::e4m3);
}

}  // namespace
}  // namespace bitmill::selftest
