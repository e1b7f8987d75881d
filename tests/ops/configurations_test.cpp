// Every launch configuration gives the same result, whichever of them the selection would have picked.
#include "backends/gpu/gpu_device.h"
#include "backends/gpu/launcher.h"
#include "backends/sim/sim_device.h"
#include "gpu/kernels/matmul/tiled.h"
#include "ops/altered_device.h"
#include "ops/expect_cases.h"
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
  AlteredDevice device(*sim, [&](const Op& any) {
    const auto& op = std::get<Matmul>(any);
    const gpu::Segment segment = gpu::segments_of(op.w).front();
    gpu::Plan plan = launcher.new_plan();
    const gpu::Packed packed =
        lower_pack(op, 1, {segment.tiles->cols(), shape.block_tokens, gpu::ir::MmaKind::f16}, plan);
    lower_tiled(op, segment, packed, shape, plan);
    launcher.run(plan, {});
  });

  for (const int tokens : {8, 16, 32, 64, 96, 128, 192, 256}) {
    if (tokens > 128 && !runtime.target().is_hopper()) break;
    for (int tiles = 1; tiles <= (runtime.target().is_hopper() && tokens > 32 && tokens <= 128 ? 2 : 1); ++tiles) {
      for (const int splits : {1, 2, 3}) {
        shape = {tokens, tiles, splits};
        SCOPED_TRACE(fmt::format("{} tokens, {} tiles a warp, {} splits", tokens, tiles, splits));
        expect_pass(device, std::array{matmul_case({{"Q4_K", tokens + 3, 128 * tiles + 5, 768}, {.bias = true}})});
      }
    }
  }
}

}  // namespace
}  // namespace bitmill::selftest
