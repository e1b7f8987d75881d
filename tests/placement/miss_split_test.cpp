// The share of the misses that the CPU takes.
#include <gtest/gtest.h>

#include <random>

#include "backends/gpu/miss_worker.h"
#include "backends/sim/sim_device.h"

namespace bitmill::gpu {
namespace {

/// The time of many matmuls of eight pairs, over the least that whole experts allow. The link's speed is 1.
double time_over_least(double miss_rate, double cpu_speed) {
  std::mt19937 random(1);
  MissSplit split;
  float share = MissSplit::kEven;
  double taken = 0;
  double least = 0;
  for (int matmul = 0; matmul < 2000; ++matmul) {
    int misses = 0;
    for (int pair = 0; pair < 8; ++pair) misses += random() % 1000 < miss_rate * 1000 ? 1 : 0;
    const auto time_with = [&](int jobs) { return std::max<double>(misses - jobs, jobs / cpu_speed); };
    const int most = std::max(misses - 1, 0);
    const int jobs = std::min(static_cast<int>(static_cast<float>(misses) * share), most);  // as the kernel has it
    if (jobs > 0) share = split.after_post(share, jobs, cpu_speed, 1);
    taken += time_with(jobs);
    double best = time_with(0);
    for (int other = 1; other <= most; ++other) best = std::min(best, time_with(other));
    least += best;
  }
  return taken / least;
}

TEST(MissSplit, ComesNearToTheBestSplitOfWholeExperts) {
  for (const double miss_rate : {0.2, 0.59, 0.9}) {
    for (const double cpu_speed : {0.3, 0.7, 0.95, 1.2, 2.0}) {
      EXPECT_LT(time_over_least(miss_rate, cpu_speed), 1.05) << miss_rate << " " << cpu_speed;
    }
  }
}

TEST(MissSplit, ACpuThatHasLostItsShareIsTriedAgain) {
  const std::unique_ptr<Runtime> runtime = make_sim_runtime({});
  MissWorker worker(*runtime, 1, {});
  const Format* format = find_format("Q4_0");
  const Segment segment{.matrix = {format, 16, 64}, .tiles = TileLayout(*format, 64)};
  volatile float& share = *worker.adopt(segment).kind->share();
  EXPECT_EQ(worker.adopt(segment).kind->share(), &share);
  share = 0.01F;
  while (share < MissSplit::kEven) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

}  // namespace
}  // namespace bitmill::gpu
