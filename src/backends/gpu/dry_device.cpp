#include "backends/gpu/dry_device.h"

#include <atomic>
#include <bit>
#include <cstring>

#include "backends/gpu/gpu_device.h"
#include "base/sizes.h"

namespace bitmill::gpu {
namespace {

constexpr int64_t kMemoryBytes = int64_t{1} << 42;

struct Idle final : Program {
  void run() override {}
};

class Zeros final : public Readback {
 public:
  void start(const void* /*from*/, int64_t bytes) override { bytes_.resize(bytes); }
  std::span<const std::byte> wait() override { return bytes_; }

 private:
  std::vector<std::byte> bytes_;
};

class DryRuntime final : public Runtime {
 public:
  DryRuntime(const Target& target, std::function<void(const ir::Kernel&)> on_kernel)
      : target_(target), on_kernel_(std::move(on_kernel)) {}

  [[nodiscard]] std::string name() const override { return "dry"; }
  [[nodiscard]] std::string description() const override { return "kernels generated, not run"; }
  [[nodiscard]] const Target& target() const override { return target_; }
  [[nodiscard]] MemoryInfo memory() const override { return {kMemoryBytes, kMemoryBytes}; }
  [[nodiscard]] bool can_access(const void* address) const override {
    return std::bit_cast<uint64_t>(address) < next_address_;
  }

  Buffer allocate(int64_t bytes) override {
    return {std::bit_cast<std::byte*>(next_address_.fetch_add(round_up(bytes + 1, 256))), [](std::byte*) {}};
  }
  Buffer allocate_queued(int64_t bytes, Stream /*stream*/) override { return allocate(bytes); }
  Buffer allocate_host_visible(int64_t bytes) override {
    return {new std::byte[bytes](), std::default_delete<std::byte[]>()};
  }

  void fill_zero(void* /*to*/, int64_t /*bytes*/, Stream /*stream*/) override {}
  void upload(void* /*to*/, const void* /*from*/, int64_t /*bytes*/) override {}
  void download(void* to, const void* /*from*/, int64_t bytes) override {
    if (bytes > 0) std::memset(to, 0, bytes);
  }
  void copy(void* /*to*/, const void* /*from*/, int64_t /*bytes*/) override {}
  std::unique_ptr<Readback> make_readback(int64_t /*bytes*/) override { return std::make_unique<Zeros>(); }
  void synchronize(Stream /*stream*/) override {}

  std::unique_ptr<LoadedKernel> load(const ir::Kernel& kernel) override {
    on_kernel_(kernel);
    return std::make_unique<LoadedKernel>();
  }
  void launch(std::span<const Launch> /*chain*/, Stream /*stream*/) override {}
  std::unique_ptr<Program> record(std::vector<Launch> /*chain*/) override { return std::make_unique<Idle>(); }

 private:
  Target target_;
  std::function<void(const ir::Kernel&)> on_kernel_;
  std::atomic<uint64_t> next_address_ = 1 << 20;
};

}  // namespace

std::unique_ptr<Device> make_dry_device(const Target& target, std::function<void(const ir::Kernel&)> on_kernel) {
  return make_gpu_device(std::make_unique<DryRuntime>(target, std::move(on_kernel)));
}

}  // namespace bitmill::gpu
