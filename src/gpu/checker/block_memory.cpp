// Loads and stores, and the rules of global memory.
#include <cstring>

#include "gpu/checker/block.h"

namespace bitmill::gpu::checker {
namespace {

using ir::Cache;
using ir::Op;

/// The flags that any byte has, and those that all have.
struct Summary {
  uint8_t any = 0;
  uint8_t all = 0;
};

Summary summarise(const uint8_t* history, uint64_t bytes) {
  uint32_t any = 0;
  uint32_t all = ~0U;
  for (uint64_t i = 0; i < bytes; i += 4) {
    uint32_t four = 0;
    if (bytes >= 4) {
      std::memcpy(&four, history + i, 4);
    } else {
      four = (history[0] | history[bytes - 1] << 8) * 0x10001U;
    }
    any |= four;
    all &= four;
  }
  any |= any >> 16;
  all &= all >> 16;
  return {static_cast<uint8_t>(any | any >> 8), static_cast<uint8_t>(all & all >> 8)};
}

uint32_t read_element(const std::byte* from, int bytes) {
  if (bytes == 1) return static_cast<uint32_t>(*from);
  uint32_t word = 0;
  if (bytes == 2) {
    std::memcpy(&word, from, 2);
  } else {
    std::memcpy(&word, from, 4);
  }
  return word;
}

}  // namespace

uint8_t* Block::global_history(int lane, uint64_t address, uint64_t bytes, uint64_t alignment) {
  uint8_t* history = global_.history(address, bytes);
  if (history == nullptr) report(lane, "out of bounds: {} bytes at {}", +bytes, global_.describe(address));
  if ((address & (alignment - 1)) != 0) {
    report(lane, "misaligned: {} is not a multiple of {}", global_.describe(address), +alignment);
  }
  return history;
}

const std::byte* Block::read_global(const Current& at, int lane, uint64_t address, uint64_t bytes) {
  const Summary history = summarise(global_history(lane, address, bytes, std::min<uint64_t>(bytes, 16)), bytes);
  // A copy may take in padding, which then reads as poison.
  const bool is_copy = at.inst.op == Op::copy_async || at.inst.op == Op::bulk_copy;
  if ((history.all & GlobalMemory::kWritten) == 0 && !is_copy) {
    report(lane, "unwritten: nothing has written the {} bytes at {}", +bytes, global_.describe(address));
  }
  if (history.any > GlobalMemory::kWritten) {
    const auto cache = static_cast<Cache>(at.inst.mode);
    if (cache == Cache::constant || cache == Cache::once) {
      report(lane, "not constant: a kernel of this chain wrote {}", global_.describe(address));
    }
    if ((history.any & GlobalMemory::kByEarlierLaunch) != 0 && (at.warp.awaited_previous >> lane & 1) == 0) {
      report(lane, "previous kernel not awaited: an earlier launch writes {}", global_.describe(address));
    }
  }
  return std::bit_cast<const std::byte*>(address);
}

std::byte* Block::write_global(const Current& at, int lane, uint64_t address, int bytes) {
  uint8_t* history = global_history(lane, address, bytes, bytes);
  if (dependent_ && (at.warp.awaited_previous >> lane & 1) == 0) {
    report(lane, "previous kernel not awaited: this writes {}", global_.describe(address));
  }
  global_.note_kernel_write(history, bytes);
  return std::bit_cast<std::byte*>(address);
}

void Block::load(const Current& at) {
  const int count = static_cast<int>(at.inst.dst.size());
  const int element_bytes = at.inst.element_bytes;
  const int bytes = count * element_bytes;
  const bool is_global = at.is_global();
  std::array<uint32_t*, 4> rows{};
  for (int i = 0; i < count; ++i) rows[i] = at.dst(i);
  for_each_lane(at.warp.active, [&](int lane) {
    const std::byte* from = is_global ? read_global(at, lane, get_lane<uint64_t>(at.src(0), lane) + at.inst.imm, bytes)
                                      : shared_.load(at.by(lane), at.shared_address(lane), bytes);
    for (int i = 0; i < count; ++i) rows[i][lane] = read_element(from + 4 * i, element_bytes);
  });
  if (count_conflicts_ && !is_global) count_bank_conflicts(at, at.warp.active, bytes);
  if (count_conflicts_ && is_global && static_cast<Cache>(at.inst.mode) == Cache::once) note_streamed(at, bytes);
}

void Block::note_streamed(const Current& at, int bytes) {
  const int64_t load = std::ssize(streamed_) + 1;
  if (at.warp.stretch == 0) at.warp.stretch = load;
  for_each_lane(at.warp.active, [&](int lane) {
    streamed_.push_back({load, at.warp.stretch, get_lane<uint64_t>(at.src(0), lane) + at.inst.imm, bytes});
  });
}

void Block::store(const Current& at) {
  const int count = static_cast<int>(at.inst.src.size()) - 1;
  const int bytes = count * at.inst.element_bytes;
  for_each_lane(at.warp.active, [&](int lane) {
    std::array<uint32_t, 4> words{};
    for (int i = 0; i < count; ++i) words[i] = at.src(i + 1)[lane];
    if (at.is_global()) {
      std::memcpy(write_global(at, lane, get_lane<uint64_t>(at.src(0), lane) + at.inst.imm, bytes), &words, bytes);
    } else {
      shared_.store(at.by(lane), at.shared_address(lane), &words, bytes);
    }
  });
  if (count_conflicts_ && !at.is_global()) count_bank_conflicts(at, at.warp.active, bytes);
}

void Block::atomic_add(const Current& at) {
  for_each_lane(at.warp.active, [&](int lane) {
    std::byte* place = nullptr;
    if (at.is_global()) {
      const uint64_t address = get_lane<uint64_t>(at.src(0), lane) + at.inst.imm;
      read_global(at, lane, address, 4);
      place = write_global(at, lane, address, 4);
    } else {
      place = shared_.update_atomically(at.by(lane), at.shared_address(lane));
    }
    const uint32_t old = read_element(place, 4);
    const uint32_t sum = at.inst.src[1].type == ir::Type::f32
                             ? std::bit_cast<uint32_t>(std::bit_cast<float>(old) + get_lane<float>(at.src(1), lane))
                             : old + at.src(1)[lane];
    std::memcpy(place, &sum, 4);
    if (!at.inst.dst.empty()) at.dst(0)[lane] = old;
  });
}

void Block::load_matrix(const Current& at) {
  at.need_whole_warp();
  const int count = static_cast<int>(at.inst.dst.size());
  for (int i = 0; i < count; ++i) {
    std::array<std::array<uint16_t, 8>, 8> matrix{};
    for (int row = 0; row < 8; ++row) {
      std::memcpy(&matrix[row], shared_.load_matrix_row(at.by(8 * i + row), at.shared_address(8 * i + row)), 16);
    }
    uint32_t* result = at.dst(i);
    if (at.inst.mode == 0) {
      std::memcpy(result, &matrix, sizeof matrix);
      continue;
    }
    for (int g = 0; g < 8; ++g) {
      for (int t = 0; t < 4; ++t) result[4 * g + t] = matrix[2 * t][g] | uint32_t{matrix[2 * t + 1][g]} << 16;
    }
  }
  if (count_conflicts_) count_bank_conflicts(at, kAllLanes >> (kWarpSize - 8 * count), 16);
}

void Block::count_bank_conflicts(const Current& at, Mask lanes, int bytes) {
  std::array<uint32_t, kWarpSize> addresses{};
  for (int lane = 0; lane < kWarpSize; ++lane) addresses[lane] = at.shared_address(lane);
  bank_conflicts_ += bank_conflicts(addresses.data(), lanes, bytes);
}

}  // namespace bitmill::gpu::checker
