// What the GPU device needs from below: memory, and a way to load and launch kernels. The CUDA driver is one such
// runtime and the checker another, so that both run exactly the same launches.
#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "base/error.h"
#include "gpu/ir/ir.h"
#include "ops/device.h"

namespace bitmill::gpu {

/// Each runtime derives its own.
class LoadedKernel {
 public:
  virtual ~LoadedKernel() = default;
};

/// When a launch may start.
enum class Start {
  chained,    // while those before it still run, until its `await_previous_kernel`
  after_all,  // once all earlier work has ended
  /// As `after_all`, but the launches after it do not wait for it, until one that is not `chained`. Consecutive ones
  /// run in order.
  beside,
};

struct Launch {
  const LoadedKernel* kernel = nullptr;
  std::array<uint32_t, 2> grid{};
  std::vector<uint64_t> args;  // one for each parameter, in the low bytes
  Start start = Start::chained;
};

/// Safe to use from several threads. Methods named as Device's mean the same.
class Runtime {
 public:
  virtual ~Runtime() = default;

  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual std::string description() const = 0;
  [[nodiscard]] virtual const Target& target() const = 0;
  [[nodiscard]] virtual MemoryInfo memory() const = 0;
  [[nodiscard]] virtual bool can_access(const void* address) const = 0;
  /// Whether the caller is capturing `stream` in a graph.
  [[nodiscard]] virtual bool is_capturing(Stream /*stream*/) const { return false; }

  /// Throws `unsupported` unless the memory is the GPU's own.
  virtual void limit_memory(int64_t /*bytes*/) {
    fail(ErrorKind::unsupported, "{} shares the host's memory, so --gpu-memory does not apply to it", name());
  }
  [[nodiscard]] virtual int64_t allocation_bytes(int64_t bytes) const { return bytes; }

  /// Freeing waits for the queued work.
  virtual Buffer allocate(int64_t bytes) = 0;
  /// Allocated and freed in the order of `stream`, without waiting, and so also inside a graph capture.
  virtual Buffer allocate_queued(int64_t bytes, Stream stream) = 0;
  /// Zeroed memory that the host and kernels can both touch.
  virtual Buffer allocate_host_visible(int64_t bytes) = 0;
  /// Much of the host's memory, which kernels can read. Throws `out_of_memory` if the system refuses.
  virtual Buffer allocate_pinned(int64_t bytes) { return allocate_host_visible(bytes); }
  /// Lets kernels read part of a mapped file where it lies, for as long as the result lives. Null if they cannot.
  virtual Buffer map(const std::byte* /*start*/, int64_t /*bytes*/) { return {}; }
  virtual void fill_zero(void* to, int64_t bytes, Stream stream) = 0;
  virtual void upload(void* to, const void* from, int64_t bytes) = 0;
  virtual void download(void* to, const void* from, int64_t bytes) = 0;
  virtual void copy(void* to, const void* from, int64_t bytes) = 0;
  /// Its `wait` knows nothing of faults.
  virtual std::unique_ptr<Readback> make_readback(int64_t bytes) = 0;
  virtual void synchronize(Stream stream) = 0;

  virtual std::unique_ptr<LoadedKernel> load(const ir::Kernel& kernel) = 0;
  /// A chain: the first launch starts after all earlier work has ended, and each other as its `start` says.
  virtual void launch(std::span<const Launch> chain, Stream stream) = 0;
  /// The same chain, to be launched many times on the device's own stream.
  virtual std::unique_ptr<Program> record(std::vector<Launch> chain) = 0;
};

}  // namespace bitmill::gpu
