#include "backends/cuda/cuda_device.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "backends/cuda/nccl.h"
#include "backends/cuda/uploader.h"
#include "backends/gpu/gpu_device.h"
#include "backends/gpu/joins_groups.h"
#include "backends/gpu/memory_budget.h"
#include "base/error.h"
#include "base/resources.h"
#include "base/sizes.h"
#include "gpu/ptx/printer.h"

namespace bitmill::cuda {
namespace {

using Scope = Context::Scope;

constexpr int kDependentLaunchInGraphs = 12030;      // the first driver version that has it
constexpr uint64_t kScratchBytesToKeep = 256 << 20;  // beyond this, the pool gives memory back at each wait

// What a process takes of a card before it allocates: a context, most of it stacks for each SM, and kernels and graphs.
constexpr int64_t kDriverBytes = 160 << 20;
constexpr int64_t kDriverBytesForEachSm = 4 << 20;

std::atomic<int64_t>& bytes_in_use_on(int ordinal) {
  static std::mutex mutex;
  static auto& cards = *new std::map<int, std::atomic<int64_t>>;  // a buffer may outlive every static
  const std::scoped_lock lock(mutex);
  return cards[ordinal];
}

/// A second stream, for the launches of one chain that start `beside`.
class SideStream {
 public:
  SideStream(const Context& context, Handle main)
      : main_(main), side_(context.new_stream()), event_(context.new_event()) {}

  [[nodiscard]] Handle handle() const { return side_.get(); }
  void fork() {
    join();
    make_await(side_.get(), main_);
    is_busy_ = true;
  }
  void join() {
    if (std::exchange(is_busy_, false)) make_await(main_, side_.get());
  }

 private:
  void make_await(Handle later, Handle earlier) const {
    driver().record_event(event_.get(), earlier);
    driver().make_stream_await(later, event_.get(), 0);
  }

  Handle main_;
  Owned side_;
  Owned event_;
  bool is_busy_ = false;
};

struct CudaKernel final : gpu::LoadedKernel {
  Owned module;
  Handle function = nullptr;
  uint32_t threads = 0;
  uint32_t shared_bytes = 0;
};

class Graph final : public Program {
 public:
  Graph(const Context& context, Handle stream, Owned instance)
      : context_(context), stream_(stream), instance_(std::move(instance)) {}

  void run() override {
    const Scope scope(context_);
    driver().launch_graph(instance_.get(), stream_);
  }

 private:
  const Context& context_;
  Handle stream_;
  Owned instance_;
};

class PinnedReadback final : public Readback {
 public:
  PinnedReadback(const Context& context, Handle stream, int64_t capacity)
      : context_(context),
        stream_(stream),
        capacity_(capacity),
        memory_(context.allocate_pinned(capacity)),
        copied_(context.new_event()) {}

  void start(const void* from, int64_t bytes) override {
    invariant(bytes <= capacity_, "a readback is larger than it was made for");
    const Scope scope(context_);
    bytes_ = bytes;
    driver().copy_to_host(memory_.get(), from, bytes, stream_);
    driver().record_event(copied_.get(), stream_);
  }

  std::span<const std::byte> wait() override {
    const Scope scope(context_);
    driver().await_event(copied_.get());
    return {memory_.get(), static_cast<size_t>(bytes_)};
  }

 private:
  const Context& context_;
  Handle stream_;
  int64_t capacity_;
  int64_t bytes_ = 0;
  Buffer memory_;
  Owned copied_;
};

class EventMarker final : public Marker {
 public:
  EventMarker(const Context& context, Handle stream)
      : context_(context), stream_(stream), event_(context.new_event()) {}

  void set() override {
    const Scope scope(context_);
    driver().record_event(event_.get(), stream_);
  }

  bool is_reached() override {
    const Scope scope(context_);
    const Status status = driver().query_event.attempt(event_.get());
    if (status != kNotReady) check(status, "running the queued work");
    return status != kNotReady;
  }

 private:
  const Context& context_;
  Handle stream_;
  Owned event_;
};

/// Where an address lies. Ordinary host memory is of unknown type.
struct Place {
  MemoryType type = MemoryType::unknown;
  uint32_t is_managed = 0;
  int ordinal = -1;

  [[nodiscard]] bool is_gpu_only() const { return type == MemoryType::device && is_managed == 0; }
};

Place place_of(const void* address) {
  constexpr std::array kWanted{PointerAttribute::memory_type, PointerAttribute::is_managed, PointerAttribute::ordinal};
  Place place;
  const std::array<void*, 3> answers{&place.type, &place.is_managed, &place.ordinal};
  driver().pointer_attributes(kWanted.size(), kWanted.data(), answers.data(), address);
  return place;
}

gpu::Target choose_target(const Context& context, bool force_sm_80) {
  const bool hopper =
      context.attribute(DeviceAttribute::major_version) == 9 && context.attribute(DeviceAttribute::minor_version) == 0;
  const int shared_bytes = context.attribute(DeviceAttribute::shared_bytes_per_block);
  const int sm_count = context.attribute(DeviceAttribute::sm_count);
  if (!force_sm_80) return {hopper ? gpu::Arch::sm_90a : gpu::Arch::sm_80, sm_count, shared_bytes};
  // A larger card then runs the very kernels that `bitmill kernels --target sm_80` writes.
  return {gpu::Arch::sm_80, std::min(sm_count, gpu::kRtx4090.sm_count),
          std::min(shared_bytes, gpu::kRtx4090.shared_bytes_per_block)};
}

Owned new_pool(const Context& context) {
  const Scope scope(context);
  const PoolProperties properties{.ordinal = context.ordinal()};
  Handle handle = nullptr;
  driver().create_pool(&handle, &properties);
  Owned pool = context.own(handle, driver().destroy_pool);
  driver().set_pool_attribute(handle, PoolAttribute::bytes_to_keep, &kScratchBytesToKeep);
  return pool;
}

class CudaRuntime final : public gpu::Runtime, public gpu::JoinsGroups {
 public:
  explicit CudaRuntime(const CudaOptions& options)
      : context_(options.ordinal),
        target_(options.apple_kernels
                    ? gpu::Target{gpu::Arch::apple, gpu::kApple.sm_count, gpu::kApple.shared_bytes_per_block}
                    : choose_target(context_, options.force_sm_80)),
        stream_(context_.new_stream()),
        pool_(new_pool(context_)),
        uploader_(context_, stream_.get()),
        budget_(bytes_in_use_on(options.ordinal)) {}

  ~CudaRuntime() override {
    const Scope scope(context_);
    driver().await_stream.attempt(stream_.get());
  }

  [[nodiscard]] std::string name() const override { return fmt::format("cuda:{}", context_.ordinal()); }
  [[nodiscard]] const gpu::Target& target() const override { return target_; }
  [[nodiscard]] std::string description() const override {
    return fmt::format("{}, {} kernels, CUDA {}.{} driver", context_.card_name(),
                       target_.is_apple() ? "Apple" : gpu::name_of(target_.arch), context_.driver_version() / 1000,
                       context_.driver_version() % 1000 / 10);
  }

  [[nodiscard]] MemoryInfo memory() const override {
    // On a Jetson or a DGX Spark the driver's figure leaves out cached files, such as the model's own, which the system
    // gives back on demand.
    if (context_.attribute(DeviceAttribute::is_integrated) != 0) {
      const HostMemory host = host_memory();
      return budget_.within({.free = host.available, .total = host.total, .is_hosts = true});
    }
    const Scope scope(context_);
    size_t free = 0;
    size_t total = 0;
    driver().memory_info(&free, &total);
    return budget_.within({static_cast<int64_t>(free), static_cast<int64_t>(total)});
  }

  void limit_memory(int64_t bytes) override {
    const int64_t drivers = kDriverBytes + kDriverBytesForEachSm * context_.attribute(DeviceAttribute::sm_count);
    if (bytes <= drivers) {
      fail(ErrorKind::out_of_memory, "--gpu-memory must be more than the {} MiB that the driver itself takes of {}",
           drivers >> 20, name());
    }
    budget_.limit(bytes, drivers);
  }

  // The driver maps 2 MiB at a time, and only smaller buffers share such a page.
  [[nodiscard]] int64_t allocation_bytes(int64_t bytes) const override {
    return round_up(bytes, bytes > 1 << 20 ? 2 << 20 : 512);
  }

  [[nodiscard]] bool can_access(const void* address) const override {
    const Scope scope(context_);
    const Place place = place_of(address);
    return place.type != MemoryType::unknown && (!place.is_gpu_only() || place.ordinal == context_.ordinal());
  }

  [[nodiscard]] bool is_capturing(Stream stream) const override {
    if (!stream) return false;
    const Scope scope(context_);
    int32_t status = 0;
    driver().capture_status(*stream, &status);
    return status != 0;
  }

  Buffer allocate(int64_t bytes) override {
    return budget_.charge(name(), allocation_bytes(bytes), [&]() -> Buffer {
      const Scope scope(context_);
      void* data = nullptr;
      check_allocation(driver().allocate.attempt(&data, std::max<int64_t>(bytes, 1)), bytes);
      return {static_cast<std::byte*>(data), [this](std::byte* owned) {
                const Scope freeing(context_);
                driver().await_stream.attempt(stream_.get());
                driver().free.attempt(owned);
              }};
    });
  }

  Buffer allocate_queued(int64_t bytes, Stream stream) override {
    return budget_.charge(name(), bytes, [&]() -> Buffer {
      const Scope scope(context_);
      void* data = nullptr;
      Handle on = handle_of(stream);
      check_allocation(driver().allocate_queued.attempt(&data, std::max<int64_t>(bytes, 1), pool_.get(), on), bytes);
      return {static_cast<std::byte*>(data), [this, on](std::byte* owned) {
                const Scope freeing(context_);
                driver().free_queued.attempt(owned, on);
              }};
    });
  }

  Buffer allocate_pinned(int64_t bytes) override {
    std::shared_ptr<std::byte> pages = context_.allocate_pinned_pages(bytes);
    return {pages.get(), [this, pages](std::byte* /*data*/) mutable {
              const Scope freeing(context_);
              driver().await_stream.attempt(stream_.get());
              pages.reset();
            }};
  }

  Buffer allocate_host_visible(int64_t bytes) override {
    Buffer buffer = context_.allocate_pinned(bytes);
    std::memset(buffer.get(), 0, bytes);
    return buffer;
  }

  void fill_zero(void* to, int64_t bytes, Stream stream) override {
    const Scope scope(context_);
    driver().fill(to, 0, bytes, handle_of(stream));
  }

  void upload(void* to, const void* from, int64_t bytes) override {
    const Scope scope(context_);
    if (bytes > 0 && place_of(from).is_gpu_only()) {
      fail(ErrorKind::invalid_argument, "data to prepare or upload must be in host memory, and this is on a GPU");
    }
    uploader_.upload(static_cast<std::byte*>(to), static_cast<const std::byte*>(from), bytes);
  }

  void download(void* to, const void* from, int64_t bytes) override {
    const Scope scope(context_);
    driver().copy_to_host(to, from, bytes, stream_.get());
    driver().await_stream(stream_.get());
  }

  void copy(void* to, const void* from, int64_t bytes) override {
    const Scope scope(context_);
    driver().copy_on_device(to, from, bytes, stream_.get());
  }

  std::unique_ptr<Readback> make_readback(int64_t bytes) override {
    return std::make_unique<PinnedReadback>(context_, stream_.get(), bytes);
  }

  void synchronize(Stream stream) override {
    const Scope scope(context_);
    driver().await_stream(handle_of(stream));
  }

  std::unique_ptr<gpu::LoadedKernel> load(const gpu::ir::Kernel& kernel) override {
    const std::string ptx = gpu::print_ptx(kernel);
    const Scope scope(context_);
    std::array<char, 1024> log{};
    constexpr std::array kOptions{JitOption::error_log, JitOption::error_log_bytes};
    std::array<void*, 2> values{log.data(), std::bit_cast<void*>(log.size() - 1)};
    Handle module = nullptr;
    const Status status =
        driver().load_module.attempt(&module, ptx.c_str(), kOptions.size(), kOptions.data(), values.data());
    check(status, fmt::format("compiling the kernel {} ({})", kernel.name, log.data()));

    auto loaded = std::make_unique<CudaKernel>();
    loaded->module = context_.own(module, driver().unload_module);
    loaded->threads = kernel.threads;
    loaded->shared_bytes = kernel.shared_bytes;
    driver().find_function(&loaded->function, module, kernel.name.c_str());
    driver().set_function_attribute(loaded->function, FunctionAttribute::dynamic_shared_bytes, kernel.shared_bytes);
    // An SM must be empty to change its split between L1 and shared memory, so kernels overlap only if all agree.
    if (target_.is_hopper())
      driver().set_function_attribute(loaded->function, FunctionAttribute::shared_percentage, 100);
    return loaded;
  }

  void launch(std::span<const gpu::Launch> chain, Stream stream) override {
    const Scope scope(context_);
    const bool overlap = target_.is_hopper() && context_.driver_version() >= kDependentLaunchInGraphs;
    const DependentLaunch dependent;
    std::vector<const void*> arguments;
    std::optional<SideStream> side;
    for (const gpu::Launch& one : chain) {
      const bool is_beside = one.start == gpu::Start::beside;
      const bool follows_side = &one != chain.data() && (&one)[-1].start == gpu::Start::beside;
      if (is_beside && !side) side.emplace(context_, handle_of(stream));
      if (is_beside && !follows_side) side->fork();
      if (one.start == gpu::Start::after_all && side) side->join();
      const bool is_chained = &one != chain.data() && one.start == gpu::Start::chained && !follows_side;
      const auto& kernel = static_cast<const CudaKernel&>(*one.kernel);
      const LaunchConfig config{.grid = {one.grid[0], one.grid[1], 1},
                                .block = {kernel.threads, 1, 1},
                                .shared_bytes = kernel.shared_bytes,
                                .stream = is_beside ? side->handle() : handle_of(stream),
                                .attributes = &dependent,
                                .attribute_count = overlap && is_chained ? 1U : 0U};
      arguments.clear();
      for (const uint64_t& argument : one.args) arguments.push_back(&argument);
      driver().launch(&config, kernel.function, arguments.data(), nullptr);
    }
    if (side) side->join();
  }

  // Captured on a stream of its own, so that other threads can go on using the device's.
  std::unique_ptr<Program> record(std::vector<gpu::Launch> chain) override {
    const Scope scope(context_);
    driver().trim_pool(pool_.get(), 0);  // programs bring their own scratch, so what loading used can go back
    const Owned stream = context_.new_stream();
    driver().begin_capture(stream.get(), CaptureMode::relaxed);
    launch(chain, stream.get());
    Handle captured = nullptr;
    driver().end_capture(stream.get(), &captured);
    const Owned graph = context_.own(captured, driver().destroy_graph);
    Handle instance = nullptr;
    driver().instantiate(&instance, graph.get(), 0);
    return std::make_unique<Graph>(context_, stream_.get(), context_.own(instance, driver().destroy_instance));
  }

  std::unique_ptr<Marker> new_marker() override { return std::make_unique<EventMarker>(context_, stream_.get()); }
  std::string new_group() override { return new_nccl_group(); }
  std::unique_ptr<Communicator> join_group(const GroupPlace& place) override {
    return join_nccl_group(context_.ordinal(), stream_.get(), place);
  }

 private:
  [[nodiscard]] Handle handle_of(Stream stream) const { return stream.value_or(stream_.get()); }

  void check_allocation(Status status, int64_t bytes) const {
    if (status == kOutOfMemory) {
      fail(ErrorKind::out_of_memory, "{} is out of memory: {} MiB more is needed, and {} MiB is free", name(),
           (bytes >> 20) + 1, memory().free >> 20);
    }
    check(status, "allocating memory");
  }

  Context context_;
  gpu::Target target_;
  Owned stream_;
  Owned pool_;
  Uploader uploader_;
  gpu::MemoryBudget budget_;
};

}  // namespace
}  // namespace bitmill::cuda

namespace bitmill {

bool has_cuda_driver() { return cuda::driver_library() != nullptr; }

std::unique_ptr<Device> make_cuda_device(const CudaOptions& options) {
  return gpu::make_gpu_device(std::make_unique<cuda::CudaRuntime>(options));
}

}  // namespace bitmill
