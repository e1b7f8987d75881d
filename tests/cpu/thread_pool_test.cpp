#include "base/thread_pool.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <latch>
#include <thread>
#include <vector>

#include "base/resources.h"

namespace bitmill {
namespace {

using namespace std::chrono_literals;

// The counters are plain, so ThreadSanitizer also checks that a job's writes are ordered before the next job's reads.
TEST(ThreadPool, RunsEveryTaskOnceBeforeItReturns) {
  for (const int threads : {1, 2, 3, 17}) {
    ThreadPool pool(threads);
    for (int job = 0; job < 300; ++job) {
      std::vector<int> runs(job % 41);
      std::vector<int> by_thread(threads);
      pool.run(std::ssize(runs), [&](int64_t task, int thread) {
        ++runs[task];
        ++by_thread.at(thread);
        if (job % 50 == 0) std::this_thread::yield();
      });
      ASSERT_EQ(runs, std::vector<int>(runs.size(), 1)) << threads << " threads";
    }
  }
}

TEST(ThreadPool, WakesEverySleeper) {
  ThreadPool pool(5);
  for (int job = 0; job < 3; ++job) {
    std::this_thread::sleep_for(20ms);
    std::latch all_at_once(5);
    std::vector<int> tasks_of(5);
    pool.run(5, [&](int64_t /*task*/, int thread) {
      ++tasks_of[thread];
      all_at_once.arrive_and_wait();
    });
    EXPECT_EQ(tasks_of, std::vector<int>(5, 1));
  }
}

TEST(ThreadPool, OthersTakeOverFromAThreadThatIsHeldUp) {
  constexpr int kTasks = 100;
  ThreadPool pool(2);
  std::latch held_up(1), the_rest(kTasks - 1);
  std::vector<int> thread_of(kTasks);
  pool.run(kTasks, [&](int64_t task, int thread) {
    thread_of[task] = thread;
    // Until task 0 is taken the other thread waits, or on a busy machine it could take that one too.
    task == 0 ? held_up.count_down() : held_up.wait();
    task == 0 ? the_rest.wait() : the_rest.count_down();
  });
  EXPECT_EQ(std::ranges::count(thread_of, thread_of[0]), 1);
}

TEST(ThreadPool, UsesNoProcessorTimeWhenIdle) {
  ThreadPool pool(2);
  pool.run(2, [](int64_t /*task*/, int /*thread*/) {});
  std::this_thread::sleep_for(100ms);
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(300ms);
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 100);
}

ContainerLimits limits_with(const std::vector<std::pair<std::string, std::string>>& files) {
  const auto root = std::filesystem::path(testing::TempDir()) / ("bitmill-cgroup-" + std::to_string(getpid()));
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  }
  const ContainerLimits limits = container_limits(root);
  std::filesystem::remove_all(root);
  return limits;
}

TEST(ContainerLimits, TakesTheTightestOfAGroupAndItsParents) {
  const ContainerLimits limits = limits_with({{"proc/self/cgroup", "0::/pod/box\n"},
                                              {"sys/fs/cgroup/pod/cpu.max", "250000 100000\n"},
                                              {"sys/fs/cgroup/pod/memory.max", "max\n"},
                                              {"sys/fs/cgroup/pod/box/cpu.max", "800000 100000\n"},
                                              {"sys/fs/cgroup/pod/box/memory.max", "1000000\n"}});
  EXPECT_EQ(limits.cores, 3);
  EXPECT_EQ(limits.memory_bytes, 1000000);
}

TEST(ContainerLimits, ReadsVersionOne) {
  const ContainerLimits limits = limits_with({{"proc/self/cgroup", "4:memory:/box\n3:cpu,cpuacct:/box\n"},
                                              {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000\n"},
                                              {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n"},
                                              {"sys/fs/cgroup/memory/box/memory.limit_in_bytes", "4096\n"}});
  EXPECT_EQ(limits.cores, 1);
  EXPECT_EQ(limits.memory_bytes, 4096);
}

TEST(ContainerLimits, FindsNoneWhereThereAreNone) {
  const ContainerLimits limits =
      limits_with({{"proc/self/cgroup", "0::/\n"}, {"sys/fs/cgroup/cpu.max", "max 100000\n"}});
  EXPECT_FALSE(limits.cores);
  EXPECT_FALSE(limits.memory_bytes);
}

}  // namespace
}  // namespace bitmill
