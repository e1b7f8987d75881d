#include "backends/sim/sim_device.h"

#include <bit>
#include <cstring>
#include <mutex>
#include <utility>

#include "backends/gpu/gpu_device.h"
#include "backends/gpu/memory_budget.h"
#include "base/error.h"

namespace bitmill {
namespace {

using gpu::checker::GlobalMemory;

constexpr int64_t kMemoryBytes = int64_t{4} << 30;

gpu::Target profile_target(const std::string& profile, int sm_count) {
  if (profile != "hopper" && profile != "rtx" && profile != "apple") {
    fail(ErrorKind::invalid_argument, "unknown profile '{}'; use sim:hopper, sim:rtx or sim:apple", profile);
  }
  gpu::Target target = profile == "hopper" ? gpu::kH100 : profile == "rtx" ? gpu::kRtx4090 : gpu::kApple;
  target.sm_count = sm_count;
  return target;
}

struct SimKernel final : gpu::LoadedKernel {
  explicit SimKernel(const gpu::ir::Kernel& kernel) : decoded(kernel) {}
  gpu::checker::DecodedKernel decoded;
};

class SimProgram final : public Program {
 public:
  SimProgram(gpu::Runtime& runtime, std::vector<gpu::Launch> chain) : runtime_(runtime), chain_(std::move(chain)) {}
  void run() override { runtime_.launch(chain_, {}); }

 private:
  gpu::Runtime& runtime_;
  std::vector<gpu::Launch> chain_;
};

class SimReadback final : public Readback {
 public:
  SimReadback(gpu::Runtime& runtime, int64_t capacity) : runtime_(runtime), capacity_(capacity) {}

  void start(const void* from, int64_t bytes) override {
    invariant(bytes <= capacity_, "a readback is larger than it was made for");
    bytes_.resize(bytes);
    runtime_.download(bytes_.data(), from, bytes);
  }
  std::span<const std::byte> wait() override { return bytes_; }

 private:
  gpu::Runtime& runtime_;
  int64_t capacity_;
  std::vector<std::byte> bytes_;
};

class SimRuntime final : public gpu::Runtime {
 public:
  explicit SimRuntime(const SimOptions& options)
      : profile_(options.profile.empty() ? "hopper" : options.profile),
        target_(profile_target(profile_, options.sm_count)),
        checker_(options.seed, options.observer) {}

  [[nodiscard]] std::string name() const override { return "sim:" + profile_; }
  [[nodiscard]] const gpu::Target& target() const override { return target_; }
  [[nodiscard]] std::string description() const override {
    return fmt::format("{} kernels checked on the CPU", target_.is_apple()    ? "Apple"
                                                        : target_.is_hopper() ? "sm_90a"
                                                                              : "sm_80");
  }

  [[nodiscard]] MemoryInfo memory() const override {
    const std::scoped_lock lock(mutex_);
    return budget_.within({kMemoryBytes - checker_.memory().allocated_bytes(), kMemoryBytes});
  }
  void limit_memory(int64_t bytes) override { budget_.limit(bytes, 0); }

  [[nodiscard]] bool can_access(const void* address) const override {
    const std::scoped_lock lock(mutex_);
    return checker_.memory().history(std::bit_cast<uint64_t>(address), 0) != nullptr;
  }

  Buffer allocate(int64_t bytes) override {
    return budget_.charge(name(), bytes, [&] { return take(bytes); });
  }

  Buffer allocate_queued(int64_t bytes, Stream /*stream*/) override { return allocate(bytes); }

  Buffer allocate_host_visible(int64_t bytes) override {
    Buffer buffer = take(bytes);
    fill_zero(buffer.get(), bytes, {});
    return buffer;
  }

  void fill_zero(void* to, int64_t bytes, Stream /*stream*/) override {
    if (bytes == 0) return;
    const std::scoped_lock lock(mutex_);
    std::memset(history(to, bytes), GlobalMemory::kWritten, bytes);
    std::memset(to, 0, bytes);
  }

  void upload(void* to, const void* from, int64_t bytes) override {
    if (bytes == 0) return;
    const std::scoped_lock lock(mutex_);
    std::memset(history(to, bytes), GlobalMemory::kWritten, bytes);
    std::memcpy(to, from, bytes);
  }

  void download(void* to, const void* from, int64_t bytes) override {
    if (bytes == 0) return;
    const std::scoped_lock lock(mutex_);
    history(from, bytes);
    std::memcpy(to, from, bytes);
  }

  void copy(void* to, const void* from, int64_t bytes) override {
    if (bytes == 0) return;
    const std::scoped_lock lock(mutex_);
    std::memcpy(history(to, bytes), history(from, bytes), bytes);  // what was never written stays so
    std::memcpy(to, from, bytes);
  }

  std::unique_ptr<Readback> make_readback(int64_t bytes) override {
    return std::make_unique<SimReadback>(*this, bytes);
  }
  void synchronize(Stream /*stream*/) override {}

  std::unique_ptr<gpu::LoadedKernel> load(const gpu::ir::Kernel& kernel) override {
    if (kernel.arch != target_.arch || kernel.shared_bytes > target_.shared_bytes_per_block) {
      fail(ErrorKind::device, "{} was not generated for {}", kernel.name, name());
    }
    return std::make_unique<SimKernel>(kernel);
  }

  void launch(std::span<const gpu::Launch> chain, Stream /*stream*/) override {
    const std::scoped_lock lock(mutex_);
    std::vector<gpu::checker::KernelLaunch> launches;
    for (const gpu::Launch& one : chain) {
      // Work on the side runs at once, which shows if it overwrites what the launches after it still read.
      const bool follows_side = &one != chain.data() && (&one)[-1].start == gpu::Start::beside;
      if (!launches.empty() && (one.start != gpu::Start::chained || follows_side))
        checker_.run(std::exchange(launches, {}));
      launches.push_back({&static_cast<const SimKernel*>(one.kernel)->decoded, one.grid, one.args});
    }
    checker_.run(launches);
  }

  std::unique_ptr<Program> record(std::vector<gpu::Launch> chain) override {
    return std::make_unique<SimProgram>(*this, std::move(chain));
  }

 private:
  Buffer take(int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    const int64_t room = kMemoryBytes - checker_.memory().allocated_bytes();
    std::byte* data = bytes >= 0 && bytes <= room ? checker_.memory().allocate(bytes) : nullptr;
    if (data == nullptr) fail(ErrorKind::out_of_memory, "sim: cannot allocate {} bytes; {} are free", bytes, room);
    return {data, [this](const std::byte* freed) {
              const std::scoped_lock freeing(mutex_);
              checker_.memory().free(freed);
            }};
  }

  uint8_t* history(const void* data, int64_t bytes) {
    const auto address = std::bit_cast<uint64_t>(data);
    uint8_t* found = checker_.memory().history(address, bytes);
    if (found == nullptr) {
      fail(ErrorKind::device, "sim: a copy of {} bytes at {} is out of bounds", bytes,
           checker_.memory().describe(address));
    }
    return found;
  }

  std::string profile_;
  gpu::Target target_;
  std::atomic<int64_t> used_ = 0;
  gpu::MemoryBudget budget_{used_};
  mutable std::mutex mutex_;
  mutable gpu::checker::Checker checker_;  // looking up an address fills a cache
};

}  // namespace

std::unique_ptr<gpu::Runtime> make_sim_runtime(const SimOptions& options) {
  return std::make_unique<SimRuntime>(options);
}

std::unique_ptr<Device> make_sim_device(const SimOptions& options) {
  return gpu::make_gpu_device(make_sim_runtime(options));
}

}  // namespace bitmill
