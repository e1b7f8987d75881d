#include "backends/gpu/gpu_device.h"

#include <algorithm>

#include "backends/gpu/expert_cache.h"
#include "backends/gpu/joins_groups.h"
#include "backends/gpu/prepare.h"
#include "gpu/kernels/common/kv_page.h"
#include "ops/operands.h"
#include "ops/ops.h"

namespace bitmill::gpu {
namespace {

class CheckedReadback final : public Readback {
 public:
  CheckedReadback(Launcher& launcher, int64_t bytes)
      : launcher_(launcher), readback_(launcher.runtime().make_readback(bytes)) {}

  void start(const void* from, int64_t bytes) override { readback_->start(from, bytes); }
  std::span<const std::byte> wait() override {
    const std::span<const std::byte> bytes = readback_->wait();
    launcher_.check_fault();
    return bytes;
  }

 private:
  Launcher& launcher_;
  std::unique_ptr<Readback> readback_;
};

struct Lowered {
  Plan plan;
  Starts starts;
};

/// For a step that waits on the link: a graph would save it nothing, and would hold scratch that experts can use.
class Relaunched final : public Program {
 public:
  Relaunched(Launcher& launcher, Lowered lowered) : launcher_(launcher), lowered_(std::move(lowered)) {
    launcher.load(lowered_.plan);
  }
  void run() override { launcher_.run(lowered_.plan, {}, lowered_.starts); }

 private:
  Launcher& launcher_;
  Lowered lowered_;
};

class GpuDevice final : public Device, public Card, public HasMarkers {
 public:
  explicit GpuDevice(std::unique_ptr<Runtime> runtime)
      : runtime_(std::move(runtime)), launcher_(*runtime_), experts_(*this, launcher_) {}

  Runtime& runtime() { return *runtime_; }

  [[nodiscard]] std::string name() const override { return runtime_->name(); }
  [[nodiscard]] std::string description() const override { return runtime_->description(); }
  [[nodiscard]] MemoryInfo memory() const override {
    MemoryInfo memory = runtime_->memory();
    memory.free = std::max<int64_t>(memory.free - experts_.bytes_yet_to_take(), 0);
    return memory;
  }
  [[nodiscard]] int64_t preferred_step_rows() const override { return runtime_->target().is_hopper() ? 2048 : 1024; }
  [[nodiscard]] int64_t kv_page_bytes(const KvLayout& layout) const override { return KvPage(layout).bytes(); }
  [[nodiscard]] bool can_access(const void* address) const override { return runtime_->can_access(address); }

  Buffer allocate(int64_t bytes) override { return runtime_->allocate(bytes); }
  Buffer allocate_queued(int64_t bytes, Stream stream) override { return runtime_->allocate_queued(bytes, stream); }
  void upload(void* to, const void* from, int64_t bytes) override { runtime_->upload(to, from, bytes); }
  void download(void* to, const void* from, int64_t bytes) override {
    runtime_->download(to, from, bytes);
    launcher_.check_fault();
  }
  void copy(void* to, const void* from, int64_t bytes) override { runtime_->copy(to, from, bytes); }
  std::unique_ptr<Readback> make_readback(int64_t bytes) override {
    return std::make_unique<CheckedReadback>(launcher_, bytes);
  }
  void synchronize(Stream stream) override {
    runtime_->synchronize(stream);
    launcher_.check_fault();
  }

  std::unique_ptr<Weights> prepare(const WeightSource& source) override {
    launcher_.provide_codebooks(source);
    return prepare_weights(*this, launcher_, source);
  }
  std::unique_ptr<Weights> borrow(const WeightSource& source) override {
    launcher_.provide_codebooks(source);
    return borrow_weights(*this, source);
  }

  void run(std::span<const Op> ops, Stream stream) override {
    const Lowered lowered = lower(ops, stream);
    launcher_.run(lowered.plan, stream, lowered.starts);
  }
  std::unique_ptr<Program> compile(std::vector<Op> ops) override {
    Lowered lowered = lower(ops, {});
    if (std::ranges::count(lowered.starts, Start::beside, &Starts::value_type::second) > 0) {
      return std::make_unique<Relaunched>(launcher_, std::move(lowered));
    }
    return launcher_.record(lowered.plan, lowered.starts);
  }

  void limit_memory(int64_t bytes) override { runtime_->limit_memory(bytes); }
  [[nodiscard]] int64_t allocation_bytes(int64_t bytes) const override { return runtime_->allocation_bytes(bytes); }
  [[nodiscard]] int64_t weight_bytes(const WeightSource& source, int64_t slots) const override {
    return prepared_bytes(*runtime_, source, slots);
  }
  [[nodiscard]] bool can_cache_experts() const override { return !runtime_->target().is_apple(); }
  std::unique_ptr<Weights> prepare_cached(const WeightSource& source, int64_t slots) override {
    if (!can_cache_experts()) fail(ErrorKind::unsupported, "{} has no expert cache", name());
    launcher_.provide_codebooks(source);
    return experts_.prepare(source, slots);
  }
  void share_misses(int threads, std::optional<float> share) override { experts_.share_misses(threads, share); }
  ExpertCounts expert_counts() override { return experts_.counts(); }
  std::string new_group() override { return groups().new_group(); }
  std::unique_ptr<Communicator> join_group(const GroupPlace& place) override { return groups().join_group(place); }
  std::unique_ptr<Marker> new_marker() override {
    auto* markers = dynamic_cast<HasMarkers*>(runtime_.get());
    return markers != nullptr ? markers->new_marker() : nullptr;
  }

 private:
  JoinsGroups& groups() {
    auto* groups = dynamic_cast<JoinsGroups*>(runtime_.get());
    if (groups == nullptr) fail(ErrorKind::unsupported, "{} cannot join a group of GPUs", name());
    return *groups;
  }

  Lowered lower(std::span<const Op> ops, Stream stream) {
    const Addresses addresses = runtime_->is_capturing(stream) ? Addresses::trusted : Addresses::checked;
    for (const Op& op : ops) validate(op, *this, addresses);
    Lowered lowered{launcher_.new_plan()};
    experts_.lower(ops, lowered.plan, lowered.starts);
    return lowered;
  }

  std::unique_ptr<Runtime> runtime_;
  Launcher launcher_;
  ExpertCache experts_;
};

}  // namespace

std::unique_ptr<Device> make_gpu_device(std::unique_ptr<Runtime> runtime) {
  return std::make_unique<GpuDevice>(std::move(runtime));
}

Runtime* runtime_of(Device& device) {
  auto* gpu = dynamic_cast<GpuDevice*>(&device);
  return gpu != nullptr ? &gpu->runtime() : nullptr;
}

}  // namespace bitmill::gpu
