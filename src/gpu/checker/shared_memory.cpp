#include "gpu/checker/shared_memory.h"

#include <algorithm>
#include <cstring>

#include "base/sizes.h"
#include "gpu/checker/global_memory.h"
#include "gpu/ir/describe.h"

namespace bitmill::gpu::checker {

using ir::Op;

void SharedMemory::reset(const DecodedKernel& kernel) {
  kernel_ = &kernel.ir;
  warps_ = kernel.ir.threads / kWarpSize;
  cell_shift_ = std::countr_zero(static_cast<unsigned>(kernel.narrowest_shared_write));
  data_.assign(kernel.ir.shared_bytes, std::byte{kPoison});
  cells_.assign(ceil_div(kernel.ir.shared_bytes, kernel.narrowest_shared_write), {});
  fenced_at_.assign(kernel.ir.threads, 0);
  if (const size_t needed = cells_.size() * warps_ * kKinds; needed > use_capacity_) {
    uses_ = std::make_unique_for_overwrite<Use[]>(needed);
    use_capacity_ = needed;
  }
}

inline std::span<SharedMemory::Cell> SharedMemory::cells(Access by, uint32_t address, uint32_t bytes,
                                                         uint32_t alignment) {
  const uint32_t offset = address - kBase;
  if (uint64_t{offset} + bytes > data_.size()) {
    report(by.thread % kWarpSize, "out of bounds: {} bytes at offset {} of {} bytes of shared memory", +bytes,
           static_cast<int32_t>(offset), data_.size());
  }
  if ((offset & (alignment - 1)) != 0) {
    report(by.thread % kWarpSize, "misaligned: shared offset {} is not a multiple of {}", +offset, +alignment);
  }
  return {cells_.data() + (offset >> cell_shift_), ((bytes - 1) >> cell_shift_) + 1};
}

void SharedMemory::report_race(Access by, const Cell& cell, int agent, int inst) const {
  const ir::Inst& other = kernel_->code[inst];
  const int lane = by.thread % kWarpSize;
  if (other.op == Op::copy_async || other.op == Op::bulk_copy) {
    report(lane, "copy not awaited: shared offset {} may still be being written by the {}", offset_of(cell),
           ir::describe(other));
  }
  if (other.op == Op::wgmma) {
    report(lane, "race: shared offset {} may still be being read by warp {}'s {}", offset_of(cell),
           agent - ordering_.wgmma_agent(0), ir::describe(other));
  }
  report(lane, "race: on shared offset {}, nothing orders this after thread {}'s {}", offset_of(cell), agent,
         ir::describe(other));
}

inline void SharedMemory::check_write(Access by, const Cell& cell) {
  if (cell.time != 0 && !ordering_.precedes(cell.agent, cell.time, by.thread)) {
    report_race(by, cell, cell.agent, cell.inst);
  }
}

inline void SharedMemory::check_uses(Access by, const Cell& cell, Kind kind) {
  for_each_lane(cell.users[kind], [&](int warp) {
    const Use& earlier = use(cell, kind, warp);
    for_each_lane(earlier.lanes, [&](int lane) {
      const int agent = kind == kWgmmaRead ? ordering_.wgmma_agent(warp) : warp * kWarpSize + lane;
      if (!ordering_.precedes(agent, earlier.time, by.thread)) report_race(by, cell, agent, earlier.inst);
    });
  });
}

inline void SharedMemory::note_use(Access by, Cell& cell, Kind kind) {
  const unsigned warp = static_cast<unsigned>(by.thread) / kWarpSize;
  Use& latest = use(cell, kind, warp);
  // Whoever is ordered after this use is also ordered after those from before the warp last met.
  const bool still_matters = (cell.users[kind] >> warp & 1) != 0 && latest.time > ordering_.met_at(warp);
  latest = {ordering_.now(), (still_matters ? latest.lanes : 0) | 1U << by.thread % kWarpSize, by.inst};
  cell.users[kind] |= 1U << warp;
}

inline void SharedMemory::read(Access by, std::span<Cell> range) {
  for (Cell& cell : range) {
    check_write(by, cell);
    check_uses(by, cell, kAtomic);
    note_use(by, cell, kRead);
  }
}

const std::byte* SharedMemory::load(Access by, uint32_t address, int bytes) {
  const std::span<Cell> range = cells(by, address, bytes, bytes);
  for (const Cell& cell : range) {
    if (cell.time != 0) continue;
    report(by.thread % kWarpSize, "unwritten: nothing has yet written shared offset {}", offset_of(cell));
  }
  read(by, range);
  return &data_[address - kBase];
}

const std::byte* SharedMemory::load_matrix_row(Access by, uint32_t address) {
  read(by, cells(by, address, 16, 16));
  return &data_[address - kBase];
}

const std::byte* SharedMemory::wgmma_read(Access by, uint32_t address, int32_t group) {
  const int warp = by.thread / kWarpSize;
  for (Cell& cell : cells(by, address, 16, 16)) {
    check_write(by, cell);
    check_uses(by, cell, kAtomic);
    const int writer = ordering_.writing_thread(cell.agent);
    if (writer >= 0 && cell.time > std::max(fenced_at_[writer], fenced_at_[by.thread])) {
      report(0, "no proxy fence: shared offset {} needs fence_async_proxy after thread {}'s {}", offset_of(cell),
             writer, ir::describe(kernel_->code[cell.inst]));
    }
    use(cell, kWgmmaRead, warp) = {group, 1, by.inst};
    cell.users[kWgmmaRead] |= 1U << warp;
  }
  return &data_[address - kBase];
}

std::byte* SharedMemory::update_atomically(Access by, uint32_t address) {
  for (Cell& cell : cells(by, address, 4, 4)) {
    if (cell.time == 0) {
      report(by.thread % kWarpSize, "unwritten: nothing has yet written shared offset {}", offset_of(cell));
    }
    check_write(by, cell);
    check_uses(by, cell, kRead);
    check_uses(by, cell, kWgmmaRead);
    note_use(by, cell, kAtomic);
  }
  return &data_[address - kBase];
}

void SharedMemory::store(Access by, uint32_t address, const void* from, int bytes) {
  const std::span<Cell> range = cells(by, address, bytes, bytes);
  std::byte* to = &data_[address - kBase];
  for (Cell& cell : range) {
    // Threads may store one value to one place with one instruction, as the lanes do after a reduction.
    if (cell.inst != by.inst || std::memcmp(to, from, bytes) != 0) check_write(by, cell);
    for (const Kind kind : {kRead, kWgmmaRead, kAtomic}) check_uses(by, cell, kind);
    cell = {ordering_.now(), by.thread, by.inst, {}};
  }
  std::memcpy(to, from, bytes);
}

std::byte* SharedMemory::copy_into(Access by, uint32_t address, uint32_t bytes, int agent, int32_t time) {
  for (Cell& cell : cells(by, address, bytes, 16)) {
    check_write(by, cell);
    for (const Kind kind : {kRead, kWgmmaRead, kAtomic}) check_uses(by, cell, kind);
    cell = {time, agent, by.inst, {}};
  }
  return &data_[address - kBase];
}

void SharedMemory::check_mbarrier(Access by, uint32_t address) {
  for (const Cell& cell : cells(by, address, 8, 8)) {
    if (cell.time == 0 || kernel_->code[cell.inst].op != Op::mbarrier_init) {
      report(by.thread % kWarpSize, "unwritten: no mbarrier is initialised at shared offset {}", address - kBase);
    }
    check_write(by, cell);
  }
}

int bank_conflicts(const uint32_t* addresses, Mask lanes, int bytes) {
  constexpr int kBanks = 32;
  const int lanes_per_pass = kWarpSize * 4 / std::max(bytes, 4);
  int conflicts = 0;
  for (int first = 0; first < kWarpSize; first += lanes_per_pass) {
    // Accesses are aligned, so two meet in all their banks or in none, and the first word of each tells which.
    std::vector<uint32_t> words;
    for (int lane = first; lane < first + lanes_per_pass; ++lane) {
      if ((lanes >> lane & 1) != 0 && std::ranges::count(words, addresses[lane] / 4) == 0) {
        words.push_back(addresses[lane] / 4);
      }
    }
    std::array<int, kBanks> demand{};
    for (const uint32_t word : words) ++demand[word % kBanks];
    conflicts += std::max(std::ranges::max(demand) - 1, 0);
  }
  return conflicts;
}

}  // namespace bitmill::gpu::checker
