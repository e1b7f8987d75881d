// Every op runs to its end in the calling thread.
#include "backends/ref/ref_device.h"

#include <cstring>
#include <new>

#include "backends/ref/ref_ops.h"
#include "backends/ref/ref_weights.h"
#include "base/error.h"
#include "base/resources.h"
#include "ops/host_readback.h"

namespace bitmill {
namespace {

constexpr std::align_val_t kAlignment{256};

class RefProgram final : public Program {
 public:
  RefProgram(Device& device, std::vector<Op> ops) : device_(device), ops_(std::move(ops)) {}
  void run() override { device_.run(ops_, {}); }

 private:
  Device& device_;
  std::vector<Op> ops_;
};

class RefDevice final : public Device {
 public:
  [[nodiscard]] std::string name() const override { return "ref"; }
  [[nodiscard]] std::string description() const override { return "plain loops in f64"; }
  [[nodiscard]] int64_t preferred_step_rows() const override { return 128; }
  [[nodiscard]] bool is_asynchronous() const override { return false; }
  [[nodiscard]] int64_t kv_page_bytes(const KvLayout& layout) const override { return ref::kv_page_bytes(layout); }
  [[nodiscard]] bool can_access(const void* address) const override { return address != nullptr; }

  [[nodiscard]] MemoryInfo memory() const override {
    const HostMemory host = host_memory();
    return {.free = host.available, .total = host.total, .is_hosts = true};
  }

  Buffer allocate(int64_t bytes) override {
    static const int64_t total = host_memory().total;
    void* data = bytes <= total ? operator new(bytes, kAlignment, std::nothrow) : nullptr;
    if (data == nullptr) fail(ErrorKind::out_of_memory, "ref: cannot allocate {} bytes", bytes);
    return {static_cast<std::byte*>(data), [](std::byte* p) { operator delete(p, kAlignment); }};
  }

  void upload(void* to, const void* from, int64_t bytes) override {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }

  void download(void* to, const void* from, int64_t bytes) override {
    synchronize({});
    if (bytes > 0) std::memcpy(to, from, bytes);
  }

  void copy(void* to, const void* from, int64_t bytes) override { upload(to, from, bytes); }

  std::unique_ptr<Readback> make_readback(int64_t /*bytes*/) override { return std::make_unique<HostReadback>(*this); }

  void synchronize(Stream /*stream*/) override {
    if (fault_.take()) fail(ErrorKind::invalid_argument, "ref: an op met a token, row or expert id out of range");
  }

  std::unique_ptr<Weights> prepare(const WeightSource& source) override {
    try {
      return std::make_unique<ref::RefWeights>(*this, source, ref::RefWeights::Storage::decoded);
    } catch (const std::bad_alloc&) {
      fail(ErrorKind::out_of_memory, "ref keeps weights in f32, and has too little memory for these; use cpu");
    }
  }

  std::unique_ptr<Weights> borrow(const WeightSource& source) override {
    return std::make_unique<ref::RefWeights>(*this, source, ref::RefWeights::Storage::borrowed);
  }

  void run(std::span<const Op> ops, Stream /*stream*/) override {
    for (const Op& op : ops) validate(op, *this);
    const auto execute = [this](const auto& op) {
      if constexpr (requires { ref::execute(op); }) {
        ref::execute(op);
      } else {
        ref::execute(op, fault_);
      }
    };
    for (const Op& op : ops) std::visit(execute, op);
  }

  std::unique_ptr<Program> compile(std::vector<Op> ops) override {
    for (const Op& op : ops) validate(op, *this);
    return std::make_unique<RefProgram>(*this, std::move(ops));
  }

 private:
  ref::Fault fault_;
};

}  // namespace

std::unique_ptr<Device> make_ref_device() { return std::make_unique<RefDevice>(); }

}  // namespace bitmill
