// What a back end provides. Work is queued in order on the device's own stream, and may finish later.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ops/batch.h"
#include "ops/weights.h"

namespace bitmill {

struct Op;
struct DeltaShape;

/// Device memory, aligned to 256 bytes, with unspecified contents. It must not outlive its device.
using Buffer = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

/// A caller's stream (a CUstream), or the device's own.
using Stream = std::optional<void*>;

/// Ops made ready to run many times. `run` neither allocates nor compiles nor waits. The programs of one device may
/// share scratch memory, so one thread at a time runs them.
class Program {
 public:
  virtual ~Program() = default;
  virtual void run() = 0;
};

/// A copy to the host that does not hold up the work queued after it.
class Readback {
 public:
  virtual ~Readback() = default;
  /// Queues the copy, of at most the size that this was made for.
  virtual void start(const void* from, int64_t bytes) = 0;
  /// Waits for that copy alone, and throws if the device has faulted. The bytes last until the next `start`.
  virtual std::span<const std::byte> wait() = 0;
};

struct MemoryInfo {
  int64_t free = 0;
  int64_t total = 0;
  bool is_hosts = false;  // the memory is the host's own, as on a CPU, a Mac or an integrated GPU
  int64_t largest_buffer = INT64_MAX;
};

/// Safe to use from several threads.
class Device {
 public:
  Device() = default;
  virtual ~Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  /// As `--device` spells it ("cuda:0"), and the hardware in words.
  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual std::string description() const = 0;
  [[nodiscard]] virtual MemoryInfo memory() const = 0;
  /// The number of rows in a step beyond which larger steps are no faster.
  [[nodiscard]] virtual int64_t preferred_step_rows() const = 0;
  /// False if queued work is done by the time the call returns, so that nothing is gained by queueing ahead.
  [[nodiscard]] virtual bool is_asynchronous() const { return true; }
  [[nodiscard]] virtual int64_t kv_page_bytes(const KvLayout& layout) const = 0;
  /// False if `address` is certainly not memory that this device can use.
  [[nodiscard]] virtual bool can_access(const void* address) const = 0;

  virtual Buffer allocate(int64_t bytes) = 0;
  /// For ops on `stream` alone: allocated and freed in its order, without waiting, and so also inside a graph capture.
  virtual Buffer allocate_queued(int64_t bytes, Stream /*stream*/) { return allocate(bytes); }
  /// Queued; `from` may be reused as soon as this returns.
  virtual void upload(void* to, const void* from, int64_t bytes) = 0;
  /// Waits for all queued work first, like `synchronize`.
  virtual void download(void* to, const void* from, int64_t bytes) = 0;
  /// Queued, within the device's memory. The two ranges are apart.
  virtual void copy(void* to, const void* from, int64_t bytes) = 0;
  virtual std::unique_ptr<Readback> make_readback(int64_t bytes) = 0;
  /// Waits for the queued work. Throws, once, if an op met a token, row or expert id out of range.
  virtual void synchronize(Stream stream) = 0;

  /// Copies host matrices into the device's fast layout. The source is not needed afterwards, unless `mapped`.
  virtual std::unique_ptr<Weights> prepare(const WeightSource& source) = 0;
  /// Uses matrices where they lie in this device's memory, which must outlive the result. Each expert is one part, and
  /// follows the one before it without a gap.
  virtual std::unique_ptr<Weights> borrow(const WeightSource& source) = 0;

  /// Both check every op with `validate` before anything runs.
  virtual void run(std::span<const Op> ops, Stream stream) = 0;
  virtual std::unique_ptr<Program> compile(std::vector<Op> ops) = 0;
};

/// Throws an error that names the op and the operand unless shapes, types and devices are as ops.h says.
void validate(const Op& op, const Device& device);
void validate(const KvLayout& layout);
void validate(const DeltaShape& shape);

}  // namespace bitmill
