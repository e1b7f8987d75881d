// Every op has run to its end when `run` returns, so there is no queue to wait for.
#include "backends/cpu/cpu_device.h"

#include <fmt/format.h>

#include <cstring>
#include <mutex>

#include "backends/cpu/cpu_ops.h"
#include "backends/cpu/cpu_weights.h"
#include "backends/cpu/kv_pages.h"
#include "backends/cpu/narrowing.h"
#include "base/parallel.h"
#include "base/resources.h"
#include "ops/host_readback.h"

namespace bitmill {
namespace {

constexpr int kMaxThreads = 1024;

class CpuDevice final : public Device {
 public:
  CpuDevice(const cpu::Level& level, bool forced, int threads)
      : level_(level), forced_(forced), context_(level.kernels(), threads) {}

  [[nodiscard]] std::string name() const override { return forced_ ? fmt::format("cpu:{}", level_.name) : "cpu"; }
  [[nodiscard]] std::string description() const override {
    const int threads = context_.pool.threads();
    return fmt::format("{} thread{}, {}", threads, threads == 1 ? "" : "s", level_.description);
  }
  [[nodiscard]] int64_t preferred_step_rows() const override { return 512; }
  [[nodiscard]] bool is_asynchronous() const override { return false; }
  [[nodiscard]] int64_t kv_page_bytes(const KvLayout& layout) const override { return cpu::kv_page_bytes(layout); }
  [[nodiscard]] bool can_access(const void* address) const override { return address != nullptr; }

  [[nodiscard]] MemoryInfo memory() const override {
    const HostMemory host = host_memory();
    return {.free = host.available, .total = host.total, .is_hosts = true};
  }

  Buffer allocate(int64_t bytes) override { return cpu::allocate_pages(bytes); }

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
    if (context_.take_fault())
      fail(ErrorKind::invalid_argument, "cpu: an op met a token, row or expert id out of range");
  }

  std::unique_ptr<Weights> prepare(const WeightSource& given) override {
    const std::optional<cpu::NarrowedWeights> narrower = cpu::narrowed(context_.kernels, given);
    const WeightSource& source = narrower ? narrower->source : given;
    auto weights = std::make_unique<cpu::CpuWeights>(*this, context_.kernels, source);
    const std::scoped_lock lock(mutex_);
    weights->own(source, arena_, context_.pool);
    return weights;
  }

  std::unique_ptr<Weights> borrow(const WeightSource& source) override {
    return std::make_unique<cpu::CpuWeights>(*this, context_.kernels, source);
  }

  void run(std::span<const Op> ops, Stream /*stream*/) override {
    make_ready(ops);
    execute(ops);
  }

  std::unique_ptr<Program> compile(std::vector<Op> ops) override {
    make_ready(ops);
    return std::make_unique<CpuProgram>(*this, std::move(ops));
  }

 private:
  class CpuProgram final : public Program {
   public:
    CpuProgram(CpuDevice& device, std::vector<Op> ops) : device_(device), ops_(std::move(ops)) {}
    void run() override { device_.execute(ops_); }

   private:
    CpuDevice& device_;
    std::vector<Op> ops_;
  };

  void make_ready(std::span<const Op> ops) {
    for (const Op& op : ops) validate(op, *this);
    const std::scoped_lock lock(mutex_);
    for (const Op& op : ops) context_.reserve(std::visit([](const auto& one) { return cpu::scratch_size(one); }, op));
  }

  void execute(std::span<const Op> ops) {
    const std::scoped_lock lock(mutex_);
    for (const Op& op : ops) std::visit([this](const auto& one) { cpu::execute(one, context_); }, op);
  }

  const cpu::Level& level_;
  bool forced_;
  std::mutex mutex_;  // for the pool, the scratch memory and the arena
  cpu::Context context_;
  cpu::WeightArena arena_;
};

}  // namespace

std::vector<std::string> cpu_levels() {
  std::vector<std::string> names;
  for (const cpu::Level& level : cpu::all_levels()) {
    if (!level.emulated && level.supported()) names.emplace_back(level.name);
  }
  return names;
}

std::unique_ptr<Device> make_cpu_device(const CpuOptions& options) {
  if (options.threads < 0 || options.threads > kMaxThreads) {
    fail(ErrorKind::invalid_argument, "cpu: {} threads were asked for; use 1 to {}, or 0 for one on each core",
         options.threads, kMaxThreads);
  }
  // Far more threads than cores would spend their time waking one another.
  const int threads =
      options.threads > 0 ? std::min(options.threads, std::max(32, 4 * usable_cores())) : usable_cores();
  for (const cpu::Level& level : cpu::all_levels()) {
    if ((options.level.empty() || options.level == level.name) && level.supported()) {
      return std::make_unique<CpuDevice>(level, !options.level.empty(), threads);
    }
  }
  fail(ErrorKind::device, "cpu: this processor has no level '{}'; it has {}", options.level,
       fmt::format("{}", fmt::join(cpu_levels(), ", ")));
}

}  // namespace bitmill
