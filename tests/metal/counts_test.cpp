// That the Apple matmuls are built for speed, as far as the checker's counts can show it.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdio>
#include <tuple>
#include <utility>

#include "backends/sim/sim_device.h"
#include "ops/issued.h"
#include "ops/ops.h"
#include "selftest/rig.h"

namespace bitmill::selftest {
namespace {

using gpu::checker::LaunchCounts;
using gpu::checker::StreamedRead;
using IrOp = gpu::ir::Op;

constexpr int64_t kCols = 4096;

LaunchCounts count_matmul(const Format& format, int64_t rows, int64_t outputs, int64_t cols = kCols) {
  std::vector<LaunchCounts> launches;
  const auto device =
      make_sim_device({.profile = "apple", .observer = [&](const LaunchCounts& c) { launches.push_back(c); }});
  Rig rig(*device, Rig::Role::tested, 1);
  rig.run(Matmul{.x = rig.normal(DType::f32, rows, cols),
                 .w = rig.weights({{{format.name, outputs}}, cols}),
                 .y = rig.output(DType::f32, rows, outputs)});
  EXPECT_EQ(launches.size(), 1U);
  return launches.at(0);
}

/// An Apple GPU has no byte permutation: it takes a shift, a mask and an or.
double instructions(LaunchCounts counts) {
  counts.instructions[IrOp::permute] *= 3;
  return static_cast<double>(issued(counts));
}

using Span = std::pair<uint64_t, uint64_t>;  // from the first address up to the second

/// The runs of adjacent bytes that each group of reads covers.
std::vector<Span> runs_by(int64_t StreamedRead::* group, const LaunchCounts& counts) {
  std::vector<std::tuple<int64_t, uint64_t, uint64_t>> reads;
  for (const StreamedRead& read : counts.streamed)
    reads.emplace_back(read.*group, read.address, read.address + read.bytes);
  std::sort(reads.begin(), reads.end());
  std::vector<Span> runs;
  int64_t last_group = 0;
  for (const auto& [number, begin, end] : reads) {
    if (std::exchange(last_group, number) != number || begin > runs.back().second) runs.emplace_back(begin, end);
    runs.back().second = std::max(runs.back().second, end);
  }
  return runs;
}

/// MLX's affine formats differ in their scales' type only by a conversion.
std::vector<const Format*> formats() {
  std::vector<const Format*> chosen;
  for (const Format& format : typical_formats()) {
    if (format.min.stream != 2 || format.has_zero_points || format.scale.encoding == Encoding::bf16)
      chosen.push_back(&format);
  }
  return chosen;
}

TEST(AppleMatvec, ReadsEachWeightByteOnceInRunsAcrossASimdgroup) {
  constexpr int64_t kOutputs = 8;
  for (const Format* format : formats()) {
    SCOPED_TRACE(format->name);
    const LaunchCounts counts = count_matmul(*format, 1, kOutputs);
    ASSERT_EQ(counts.kernel, "apple_matvec");
    // Lanes that want the same bytes in one instruction share one read.
    std::vector<Span> reads = runs_by(&StreamedRead::load, counts);
    std::sort(reads.begin(), reads.end());
    int64_t bytes = 0;
    uint64_t reached = 0;
    for (const auto& [begin, end] : reads) {
      ASSERT_GE(begin, std::exchange(reached, end));
      bytes += static_cast<int64_t>(end - begin);
    }
    EXPECT_EQ(bytes, (Matrix{format, kOutputs, kCols}.bytes()));

    // In a turn, the 32 lanes cover whole blocks without a gap: of the codes' stream, 256 bytes or more.
    int64_t in_long_runs = 0;
    for (const auto& [begin, end] : runs_by(&StreamedRead::stretch, counts))
      in_long_runs += end - begin >= 256 ? static_cast<int64_t>(end - begin) : 0;
    EXPECT_GE(in_long_runs, kOutputs * format->row_bytes(0, kCols));
  }
}

TEST(AppleMatvec, TakesAtMostFourInstructionsForAWeightOfFourBits) {
  constexpr int64_t kOutputs = 16;
  for (const Format& format : typical_formats()) {
    if (format.code.bits() != 4) continue;
    const double each = instructions(count_matmul(format, 1, kOutputs)) * gpu::kWarpSize / (kOutputs * kCols);
    std::printf("%-18s %.2f\n", format.name.c_str(), each);
    EXPECT_LE(each, 4) << format.name;
  }
}

// Decoding a weight takes one fma, and nothing else in the kernel but a group's scale does.
TEST(AppleTiled, DecodesAWeightOnceFor32TokensOrMore) {
  constexpr int64_t kOutputs = 64, kWidth = 256;
  for (const char* name : {"Q4_K", "mlx-4-g64-bf16"}) {
    for (const int64_t rows : {32, 64, 96, 256}) {
      const LaunchCounts counts = count_matmul(*find_format(name), rows, kOutputs, kWidth);
      ASSERT_EQ(counts.kernel, "apple_tiled");
      const int64_t decodings = counts.instructions.at(IrOp::fma) * gpu::kWarpSize / (kOutputs * kWidth);
      EXPECT_EQ(rows / decodings, rows % 64 == 0 ? 64 : 32) << name << " with " << rows << " rows";
      EXPECT_EQ(counts.instructions.at(IrOp::simd_multiply) * 8 * 8 * 8, rows * kOutputs * kWidth);
    }
  }
}

}  // namespace
}  // namespace bitmill::selftest
