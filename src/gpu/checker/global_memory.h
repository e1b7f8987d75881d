// Host memory that stands for a GPU's, with a record of who has written each byte.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace bitmill::gpu::checker {

/// What memory holds until it is written: NaN in every float type, and an index that is out of range.
constexpr int kPoison = 0xFF;

class GlobalMemory {
 public:
  // A byte's history.
  static constexpr uint8_t kWritten = 1;
  static constexpr uint8_t kByEarlierLaunch = 2;  // of the chain that is running
  static constexpr uint8_t kByThisLaunch = 4;
  static constexpr uint8_t kByEndedLaunch = 8;  // of this chain, and known to have ended

  /// Aligned to 256 bytes and full of poison; null if the host has no room.
  std::byte* allocate(int64_t bytes);
  void free(const std::byte* data);
  [[nodiscard]] int64_t allocated_bytes() const { return allocated_bytes_; }

  /// The history of these bytes, or null unless they lie in one allocation.
  uint8_t* history(uint64_t address, uint64_t bytes) {
    if (!recent_.holds(address, bytes)) recent_ = nearest(address);
    return recent_.holds(address, bytes) ? recent_.history + (address - recent_.start) : nullptr;
  }
  /// Says where an address lies, for a report.
  [[nodiscard]] std::string describe(uint64_t address) const;

  void note_kernel_write(uint8_t* history, int bytes);
  /// The launches before this one will have ended before the next starts.
  void settle_earlier_launches();
  void end_launch();
  void end_chain();

 private:
  struct Region {
    uint64_t start = 0;
    uint64_t size = 0;
    uint8_t* history = nullptr;

    [[nodiscard]] bool holds(uint64_t address, uint64_t bytes) const {
      return address - start <= size && bytes <= size - (address - start);
    }
  };
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };
  struct Allocation {
    std::unique_ptr<std::byte, Free> data;
    std::unique_ptr<uint8_t, Free> history;
    uint64_t size = 0;
  };

  /// The last allocation that starts at or before `address`.
  [[nodiscard]] Region nearest(uint64_t address) const;

  std::map<uint64_t, Allocation> allocations_;
  int64_t allocated_bytes_ = 0;
  Region recent_;
  std::vector<std::span<uint8_t>> launch_writes_;
  std::vector<std::span<uint8_t>> chain_writes_;
  size_t settled_writes_ = 0;
};

}  // namespace bitmill::gpu::checker
