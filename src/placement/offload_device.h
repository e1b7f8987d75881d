// A card and the CPU as one device. Every tensor lies on the card. An op whose weights are the CPU's runs there, on
// copies of its operands, and all others run on the card.
#pragma once

#include <memory>
#include <mutex>

#include "placement/forwarding_device.h"

namespace bitmill {

class OffloadDevice final : public ForwardingDevice {
 public:
  /// Both devices must outlive it. `kept_free` is left out of the free memory that it reports.
  OffloadDevice(Device& card, Device& cpu, int64_t step_rows, int64_t kept_free)
      : ForwardingDevice(card), card_(card), cpu_(cpu), step_rows_(step_rows), kept_free_(kept_free) {}

  [[nodiscard]] MemoryInfo memory() const override;
  [[nodiscard]] int64_t preferred_step_rows() const override { return step_rows_; }
  /// Unlike a card's, these wait for whatever comes before the CPU's last op.
  void run(std::span<const Op> ops, Stream stream) override;
  std::unique_ptr<Program> compile(std::vector<Op> ops) override;

 private:
  class CpuStage;

  [[nodiscard]] bool is_cpus(Op op) const;
  /// The runs of consecutive ops that have one device.
  [[nodiscard]] std::vector<std::span<const Op>> stages_of(std::span<const Op> ops) const;
  std::shared_ptr<std::byte> reserve(int64_t bytes);

  Device& card_;
  Device& cpu_;
  int64_t step_rows_;
  int64_t kept_free_;
  std::mutex mutex_;  // for the copies, which all stages keep in the same memory
  std::shared_ptr<std::byte> copies_;
  int64_t copy_bytes_ = 0;
};

}  // namespace bitmill
