#include "backends/gpu/gpu_device.h"

#include "backends/gpu/prepare.h"
#include "gpu/kernels/common/kv_page.h"
#include "gpu/kernels/lower.h"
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

class GpuDevice final : public Device {
 public:
  explicit GpuDevice(std::unique_ptr<Runtime> runtime) : runtime_(std::move(runtime)), launcher_(*runtime_) {}

  Runtime& runtime() { return *runtime_; }

  [[nodiscard]] std::string name() const override { return runtime_->name(); }
  [[nodiscard]] std::string description() const override { return runtime_->description(); }
  [[nodiscard]] MemoryInfo memory() const override { return runtime_->memory(); }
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

  void run(std::span<const Op> ops, Stream stream) override { launcher_.run(plan_for(ops, stream), stream); }
  std::unique_ptr<Program> compile(std::vector<Op> ops) override { return launcher_.record(plan_for(ops, {})); }

 private:
  [[nodiscard]] Plan plan_for(std::span<const Op> ops, Stream stream) const {
    const Addresses addresses = runtime_->is_capturing(stream) ? Addresses::trusted : Addresses::checked;
    for (const Op& op : ops) validate(op, *this, addresses);
    Plan plan = launcher_.new_plan();
    lower(ops, plan);
    return plan;
  }

  std::unique_ptr<Runtime> runtime_;
  Launcher launcher_;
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
