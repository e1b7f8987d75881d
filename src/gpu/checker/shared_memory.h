// A block's shared memory, which checks every access against the ones before it.
//
// It is watched in cells as wide as the kernel's narrowest write. A cell remembers its last write and, for each warp,
// the uses since then.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <span>

#include "gpu/checker/decode.h"
#include "gpu/checker/ordering.h"

namespace bitmill::gpu::checker {

/// Who makes an access, and at which instruction.
struct Access {
  int thread = 0;
  int inst = 0;
};

class SharedMemory {
 public:
  static constexpr uint32_t kBase = 1024;  // not zero, so that a forgotten base is out of bounds

  explicit SharedMemory(const Ordering& ordering) : ordering_(ordering) {}
  void reset(const DecodedKernel& kernel);

  // Each checks bounds, alignment and order, and returns the bytes.
  const std::byte* load(Access by, uint32_t address, int bytes);
  /// Memory that was never written reads as poison: matrices often have rows whose results nobody uses.
  const std::byte* load_matrix_row(Access by, uint32_t address);
  const std::byte* wgmma_read(Access by, uint32_t address, int32_t group);
  std::byte* update_atomically(Access by, uint32_t address);
  void store(Access by, uint32_t address, const void* from, int bytes);
  std::byte* copy_into(Access by, uint32_t address, uint32_t bytes, int agent, int32_t time);
  /// Checks that an mbarrier was made here, and that `by` knows it.
  void check_mbarrier(Access by, uint32_t address);

  void fence_async_proxy(int thread, int32_t time) { fenced_at_[thread] = time; }

 private:
  enum Kind { kRead, kWgmmaRead, kAtomic, kKinds };
  struct Cell {
    int32_t time;  // 0 if never written
    int32_t agent;
    int32_t inst;
    std::array<uint32_t, kKinds> users;  // a bit for each warp
  };
  struct Use {
    int32_t time;
    Mask lanes;
    int32_t inst;
  };

  std::span<Cell> cells(Access by, uint32_t address, uint32_t bytes, uint32_t alignment);
  Use& use(const Cell& cell, Kind kind, int warp) {
    return uses_[(kind * warps_ + warp) * cells_.size() + (&cell - cells_.data())];
  }
  void check_write(Access by, const Cell& cell);
  void check_uses(Access by, const Cell& cell, Kind kind);
  void note_use(Access by, Cell& cell, Kind kind);
  void read(Access by, std::span<Cell> range);
  [[noreturn]] void report_race(Access by, const Cell& cell, int agent, int inst) const;
  [[nodiscard]] size_t offset_of(const Cell& cell) const { return (&cell - cells_.data()) << cell_shift_; }

  const Ordering& ordering_;
  const ir::Kernel* kernel_ = nullptr;
  int warps_ = 0;
  int cell_shift_ = 0;
  std::vector<std::byte> data_;
  std::vector<Cell> cells_;
  std::unique_ptr<Use[]> uses_;  // meaningful only where `Cell::users` says so, and so never cleared
  size_t use_capacity_ = 0;
  std::vector<int32_t> fenced_at_;
};

/// The passes beyond the fewest possible that the 32 banks need to serve these lanes, each of which takes `bytes`.
int bank_conflicts(const uint32_t* addresses, Mask lanes, int bytes);

}  // namespace bitmill::gpu::checker
