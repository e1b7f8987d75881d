// Times the CPU's side of the expert cache with no GPU. It posts misses of qwen3-30b-a3b's shapes as the GPU would,
// from a stack that is larger than the processor's caches.
//
//     expert_misses [THREADS] [FORMAT...]
#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <random>

#include "backends/gpu/miss_worker.h"
#include "backends/sim/sim_device.h"

namespace bitmill::gpu {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kStackBytes = 256 << 20;
constexpr int kJobs = 2;
constexpr int kPosts = 200;

/// The median time from a post to its answer, in seconds.
double time_posts(MissWorker& worker, const HostStack& stack, bool is_gate_and_up) {
  Mailbox& box = *worker.mailbox();
  const HostStack* address = &stack;
  std::mt19937 random(1);
  std::vector<double> times;
  for (int post = 0; post < kPosts; ++post) {
    box.jobs = kJobs;
    box.has_norm = is_gate_and_up ? 1 : 0;
    std::memcpy(box.stack, static_cast<const void*>(&address), sizeof box.stack);
    std::fill_n(box.gains, stack.segment.matrix.cols, 1.0F);
    for (int job = 0; job < kJobs; ++job) {
      box.experts[job] = random() % stack.segment.experts;
      std::fill_n(box.inputs[job], stack.segment.matrix.cols, static_cast<float>(1 + post));
    }
    const Clock::time_point start = Clock::now();
    __atomic_store_n(&box.posted, box.posted + 1, __ATOMIC_RELEASE);
    while (__atomic_load_n(&box.done, __ATOMIC_ACQUIRE) != box.posted) std::this_thread::yield();
    times.push_back(std::chrono::duration<double>(Clock::now() - start).count());
  }
  std::ranges::sort(times);
  return times[kPosts / 2];
}

int run(int threads, const std::vector<std::string>& formats) {
  const std::unique_ptr<Runtime> runtime = make_sim_runtime({});
  MissWorker worker(*runtime, threads, {});
  const std::vector<std::byte> tiles(kStackBytes, std::byte{0x35});  // which gives every kind of scale a usual size
  for (const std::string& name : formats) {
    const Format* format = find_format(name);
    for (const auto& [rows, cols] : {std::pair{1536, 2048}, {2048, 768}}) {
      if (format == nullptr || !HostTiles::supports(TileLayout(*format, cols))) {
        fmt::print(stderr, "error: the CPU takes no misses in {}\n", name);
        return 1;
      }
      Segment segment{.matrix = {format, rows, cols, {tiles.data()}}, .tiles = TileLayout(*format, cols)};
      segment.experts = kStackBytes / segment.expert_tile_bytes();
      const double seconds = time_posts(worker, worker.adopt(segment), rows < cols);
      fmt::print("{:8} {:4} x {:4}: {:6.1f} us for {} experts, {:5.2f} GB/s\n", name, rows, cols, seconds * 1e6, kJobs,
                 static_cast<double>(kJobs * segment.expert_tile_bytes()) / seconds / 1e9);
    }
  }
  return 0;
}

}  // namespace
}  // namespace bitmill::gpu

int main(int count, char** words) {
  std::vector<std::string> formats(words + std::min(count, 2), words + count);
  if (formats.empty()) formats = {"Q4_K", "Q6_K", "Q8_0", "MXFP4"};
  return bitmill::gpu::run(count > 1 ? std::max(std::stoi(words[1]), 1) : 1, formats);
}
