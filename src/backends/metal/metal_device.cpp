#include "backends/metal/metal_device.h"

#include <cstring>

#include "backends/gpu/gpu_device.h"
#include "backends/metal/queue.h"
#include "base/error.h"

namespace bitmill::metal {
namespace {

constexpr int64_t kMostStagedBytes = 4 << 20;  // a larger upload waits for the GPU, and is then copied only once

/// On macOS a blit moves whole words.
bool can_blit(UInteger offset, int64_t bytes) { return offset % 4 == 0 && bytes % 4 == 0; }

SharedRegion region_of(const Memory& memory, const void* address, int64_t bytes) {
  SharedRegion region = memory.find(address);
  if (!region || reinterpret_cast<uintptr_t>(address) + bytes > region->end) {
    fail(ErrorKind::invalid_argument, "a copy of {} bytes does not lie in the memory of metal", bytes);
  }
  return region;
}

Owned open_gpu() {
  if (!has_metal()) fail(ErrorKind::device, "no Metal: it needs a Mac with Apple silicon; use the device cpu");
  const Pool pool;
  Owned device(functions()->default_device());
  if (!device) fail(ErrorKind::device, "Metal has no GPU for this process; use the device cpu");
  if (!methods().supports_family(device.get(), kFamilyApple7) ||
      !methods().supports_family(device.get(), kFamilyMetal3)) {
    fail(ErrorKind::unsupported,
         "metal needs an M1 or later and macOS 13 or later, which {} here is not; use the device cpu",
         text_of(methods().name(device.get())));
  }
  return device;
}

class Recorded final : public Program {
 public:
  Recorded(Queue& queue, std::shared_ptr<const Chain> chain) : queue_(queue), chain_(std::move(chain)) {}
  void run() override { queue_.run(chain_); }

 private:
  Queue& queue_;
  std::shared_ptr<const Chain> chain_;
};

class BlitReadback final : public Readback {
 public:
  BlitReadback(const Memory& memory, Queue& queue, int64_t capacity)
      : memory_(memory), queue_(queue), capacity_(capacity), copy_(memory.new_region(capacity)) {}

  void start(const void* from, int64_t bytes) override {
    invariant(bytes <= capacity_, "a readback is larger than it was made for");
    bytes_ = bytes;
    if (bytes > 0) {
      const SharedRegion region = region_of(memory_, from, bytes);
      if (can_blit(region->offset_of(from), bytes)) {
        queue_.copy(region, region->offset_of(from), copy_, 0, bytes);
      } else {
        queue_.drain();
        std::memcpy(copy_->start, from, bytes);
      }
    }
    ticket_ = queue_.submit();
  }

  std::span<const std::byte> wait() override {
    queue_.submit();  // whatever was queued since, so that the GPU has work while the host uses this result
    queue_.wait(ticket_);
    return {copy_->start, static_cast<size_t>(bytes_)};
  }

 private:
  const Memory& memory_;
  Queue& queue_;
  int64_t capacity_;
  SharedRegion copy_;
  int64_t bytes_ = 0;
  Queue::Ticket ticket_ = 0;
};

class MetalRuntime final : public gpu::Runtime {
 public:
  [[nodiscard]] std::string name() const override { return "metal"; }
  [[nodiscard]] const gpu::Target& target() const override { return gpu::kApple; }
  [[nodiscard]] std::string description() const override {
    const Pool pool;
    return text_of(methods().name(device_.get())) + ", Metal 3";
  }
  [[nodiscard]] MemoryInfo memory() const override { return memory_.info(); }
  [[nodiscard]] bool can_access(const void* address) const override { return memory_.find(address) != nullptr; }

  Buffer allocate(int64_t bytes) override { return memory_.allocate(bytes); }
  Buffer allocate_queued(int64_t bytes, Stream stream) override {
    require_own(stream);
    return allocate(bytes);
  }
  Buffer allocate_host_visible(int64_t bytes) override {
    Buffer buffer = allocate(bytes);
    std::memset(buffer.get(), 0, bytes);
    return buffer;
  }
  Buffer map(const std::byte* start, int64_t bytes) override {
    return memory_.map(start, bytes, [this] { queue_.drain(); });
  }

  void fill_zero(void* to, int64_t bytes, Stream stream) override {
    require_own(stream);
    if (bytes == 0) return;
    const SharedRegion region = region_of(memory_, to, bytes);
    if (can_blit(region->offset_of(to), bytes)) return queue_.fill_zero(region, region->offset_of(to), bytes);
    queue_.drain();
    std::memset(to, 0, bytes);
  }

  void upload(void* to, const void* from, int64_t bytes) override {
    if (bytes == 0) return;
    const SharedRegion region = region_of(memory_, to, bytes);
    if (bytes <= kMostStagedBytes && can_blit(region->offset_of(to), bytes) && !queue_.is_idle()) {
      const SharedRegion staging = memory_.new_region(bytes);
      std::memcpy(staging->start, from, bytes);
      return queue_.copy(staging, 0, region, region->offset_of(to), bytes);
    }
    queue_.drain();
    std::memcpy(to, from, bytes);
  }

  void download(void* to, const void* from, int64_t bytes) override {
    synchronize({});
    if (bytes == 0) return;
    region_of(memory_, from, bytes);
    std::memcpy(to, from, bytes);
  }

  void copy(void* to, const void* from, int64_t bytes) override {
    if (bytes == 0) return;
    const SharedRegion source = region_of(memory_, from, bytes);
    const SharedRegion target = region_of(memory_, to, bytes);
    if (can_blit(source->offset_of(from), bytes) && can_blit(target->offset_of(to), bytes)) {
      return queue_.copy(source, source->offset_of(from), target, target->offset_of(to), bytes);
    }
    queue_.drain();
    std::memcpy(to, from, bytes);
  }

  std::unique_ptr<Readback> make_readback(int64_t bytes) override {
    return std::make_unique<BlitReadback>(memory_, queue_, bytes);
  }

  void synchronize(Stream stream) override {
    require_own(stream);
    queue_.wait(queue_.submit());
  }

  std::unique_ptr<gpu::LoadedKernel> load(const gpu::ir::Kernel& kernel) override {
    return compile(device_.get(), kernel);
  }

  void launch(std::span<const gpu::Launch> chain, Stream stream) override {
    require_own(stream);
    queue_.run(std::make_shared<Chain>(std::vector(chain.begin(), chain.end()), memory_));
    queue_.submit();
  }

  std::unique_ptr<Program> record(std::vector<gpu::Launch> chain) override {
    return std::make_unique<Recorded>(queue_, std::make_shared<Chain>(std::move(chain), memory_));
  }

 private:
  static void require_own(Stream stream) {
    if (stream.value_or(nullptr) != nullptr) fail(ErrorKind::invalid_argument, "metal takes no stream of the caller's");
  }

  Owned device_ = open_gpu();
  Memory memory_{device_.get()};
  Queue queue_{device_.get()};
};

}  // namespace
}  // namespace bitmill::metal

namespace bitmill {

bool has_metal() { return metal::functions() != nullptr; }

std::unique_ptr<Device> make_metal_device() { return gpu::make_gpu_device(std::make_unique<metal::MetalRuntime>()); }

}  // namespace bitmill
