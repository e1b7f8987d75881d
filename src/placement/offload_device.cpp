#include "placement/offload_device.h"

#include <algorithm>
#include <bit>

#include "base/error.h"
#include "base/sizes.h"
#include "ops/operands.h"
#include "placement/sequence.h"

namespace bitmill {
namespace {

/// Bytes of the card, and where their copy is.
struct CopiedRange {
  std::byte* first = nullptr;
  std::byte* end = nullptr;
  int64_t offset = 0;
};

CopiedRange range_of(const Tensor& tensor) {
  auto* first = static_cast<std::byte*>(tensor.data);
  return {first, first + ((tensor.rows - 1) * tensor.stride + tensor.cols) * size_of(tensor.dtype)};
}

/// In order, with those that overlap as one.
std::vector<CopiedRange> merged(std::vector<CopiedRange> ranges) {
  std::ranges::sort(ranges, {}, &CopiedRange::first);
  std::vector<CopiedRange> result;
  for (const CopiedRange& range : ranges) {
    if (result.empty() || range.first >= result.back().end) result.push_back(range);
    result.back().end = std::max(result.back().end, range.end);
  }
  return result;
}

/// Any other output may be read too, or have gaps that must stay as they are.
bool is_only_written(const Op& op, const Tensor& output) {
  const auto* matmul = std::get_if<Matmul>(&op);
  const bool replaces = (matmul != nullptr && !matmul->accumulate) || std::holds_alternative<Embed>(op);
  return replaces && (output.rows == 1 || output.stride == output.cols);
}

}  // namespace

class OffloadDevice::CpuStage final : public Program {
 public:
  CpuStage(OffloadDevice& device, std::span<const Op> given) : device_(device) {
    std::vector<Op> ops(given.begin(), given.end());
    std::vector<Tensor*> tensors;
    for (Op& op : ops) add_operands(op, tensors);
    downloads_ = merged(std::move(downloads_));
    uploads_ = merged(std::move(uploads_));
    all_ = merged(std::move(all_));
    int64_t bytes = 0;
    for (CopiedRange& range : all_) {
      range.offset = round_up(bytes, 256) + static_cast<int64_t>(std::bit_cast<uintptr_t>(range.first) % 256);
      bytes = range.offset + (range.end - range.first);
    }
    memory_ = device.reserve(bytes);
    for (Tensor* tensor : tensors) tensor->data = copy_of(static_cast<std::byte*>(tensor->data));
    program_ = device.cpu_.compile(std::move(ops));
  }

  void run() override {
    const std::scoped_lock lock(device_.mutex_);
    Device& card = device_.card_;
    for (const CopiedRange& range : downloads_)
      card.download(copy_of(range.first), range.first, range.end - range.first);
    program_->run();
    device_.cpu_.synchronize({});
    for (const CopiedRange& range : uploads_) card.upload(range.first, copy_of(range.first), range.end - range.first);
  }

 private:
  void add_operands(Op& op, std::vector<Tensor*>& tensors) {
    const OperandList operands = operands_of(op, device_.cpu_);
    if (!operands.caches.empty()) {
      fail(ErrorKind::unsupported, "{} cannot have its weights on the CPU and its cache on a GPU", operands.op);
    }
    const std::vector<CopiedRange> made_here = uploads_;
    for (const auto& [tensor, is_output] : operands.tensors) {
      const CopiedRange range = all_.emplace_back(range_of(*tensor));
      const auto covers = [&](const CopiedRange& made) { return made.first <= range.first && range.end <= made.end; };
      if (!(is_output && is_only_written(op, *tensor)) && std::ranges::none_of(made_here, covers)) {
        downloads_.push_back(range);
      }
      if (is_output) uploads_.push_back(range);
      tensors.push_back(tensor);
    }
  }

  [[nodiscard]] std::byte* copy_of(std::byte* address) const {
    const CopiedRange& range = *std::prev(std::ranges::upper_bound(all_, address, {}, &CopiedRange::first));
    return memory_.get() + range.offset + (address - range.first);
  }

  OffloadDevice& device_;
  std::vector<CopiedRange> all_;
  std::vector<CopiedRange> downloads_;
  std::vector<CopiedRange> uploads_;
  std::shared_ptr<std::byte> memory_;
  std::unique_ptr<Program> program_;
};

MemoryInfo OffloadDevice::memory() const {
  MemoryInfo memory = card_.memory();
  memory.free = std::max<int64_t>(memory.free - kept_free_, 0);
  return memory;
}

bool OffloadDevice::is_cpus(Op op) const {
  return std::ranges::any_of(operands_of(op, card_).weights,
                             [&](const WeightView* view) { return &view->weights->device() == &cpu_; });
}

std::vector<std::span<const Op>> OffloadDevice::stages_of(std::span<const Op> ops) const {
  std::vector<std::span<const Op>> stages;
  while (!ops.empty()) {
    const bool on_cpu = is_cpus(ops[0]);
    const auto end = std::ranges::find_if(ops, [&](const Op& op) { return is_cpus(op) != on_cpu; });
    stages.emplace_back(ops.begin(), end);
    ops = {end, ops.end()};
  }
  return stages;
}

// Stages that were made earlier keep the smaller memory.
std::shared_ptr<std::byte> OffloadDevice::reserve(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (bytes > copy_bytes_) {
    const int64_t size = std::max(bytes, 2 * copy_bytes_);
    copies_ = cpu_.allocate(size);
    copy_bytes_ = size;
  }
  return copies_;
}

void OffloadDevice::run(std::span<const Op> ops, Stream stream) {
  invariant(!stream, "a model's ops run on its device's own stream");
  for (const std::span<const Op> stage : stages_of(ops)) {
    if (is_cpus(stage[0])) {
      CpuStage(*this, stage).run();
    } else {
      card_.run(stage, {});
    }
  }
}

std::unique_ptr<Program> OffloadDevice::compile(std::vector<Op> ops) {
  auto program = std::make_unique<ProgramSequence>();
  for (const std::span<const Op> stage : stages_of(ops)) {
    program->add(is_cpus(stage[0]) ? std::make_unique<CpuStage>(*this, stage)
                                   : card_.compile({stage.begin(), stage.end()}));
  }
  return program;
}

}  // namespace bitmill
