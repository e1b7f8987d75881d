// The tensor cores: where mma, wgmma and simd matrices find their operands, and the rules for wgmma's registers.
#include <algorithm>
#include <cstring>

#include "gpu/checker/block.h"
#include "gpu/checker/matrix.h"

namespace bitmill::gpu::checker {
namespace {

using ir::Op;

constexpr uint32_t kRowBytes = 128;

/// A matrix descriptor, in bytes.
struct Descriptor {
  explicit Descriptor(uint64_t bits)
      : start((bits & 0x3FFF) << 4), leading((bits >> 16 & 0x3FFF) << 4), stride((bits >> 32 & 0x3FFF) << 4) {
    if ((bits & ~uint64_t{0x3FFF'3FFF'3FFF}) != uint64_t{1} << 62) {
      report(0, "out of bounds: {:#x} is not a descriptor with the 128-byte swizzle", bits);
    }
    if (start % (8 * kRowBytes) >= kRowBytes || stride % (8 * kRowBytes) != 0) {
      report(0, "misaligned: a swizzled tile must start in a row at a multiple of 1,024 bytes, not at shared offset {}",
             static_cast<int32_t>(start - SharedMemory::kBase));
    }
  }

  /// The address of 16 bytes of a row. The swizzle works on the bits of the address itself.
  [[nodiscard]] uint32_t chunk(uint32_t row, uint32_t offset) const {
    const uint32_t plain = start + row / 8 * stride + row % 8 * kRowBytes + offset;
    return plain ^ plain / kRowBytes % 8 * 16;
  }

  uint32_t start;
  uint32_t leading;  // between blocks of 64 columns, when transposed
  uint32_t stride;   // between groups of 8 rows
};

}  // namespace

void Block::mma(const Current& at) {
  at.need_whole_warp();
  ProductTile tile;
  for (int half = 0; half < 2; ++half) {
    for (int g = 0; g < 8; ++g) std::memcpy(&tile.b[g][4 * half], at.src(4 + half) + 4 * g, 16);
  }
  tile.c = {at.src(6), at.src(7), at.src(8), at.src(9)};
  tile.d = {at.dst(0), at.dst(1), at.dst(2), at.dst(3)};
  multiply(static_cast<ir::MmaKind>(at.inst.mode), {at.src(0), at.src(1), at.src(2), at.src(3)}, &tile, 1);
}

/// Metal does not say which lane holds an element, so loads and stores each use an order that no kernel would guess.
void Block::move_simd_matrix(const Current& at) {
  at.need_whole_warp();
  const auto start = static_cast<uint32_t>(at.uniform(0) + at.inst.imm);
  for (int pair = 0; pair < kWarpSize; ++pair) {
    const int row = pair / 4;
    const int column = pair % 4 * 2;
    const auto address = static_cast<uint32_t>(start + 4 * (row * at.inst.imm2 + column));
    if (at.inst.op == Op::simd_store) {
      shared_.store(at.by((11 * pair + 3) % kWarpSize), address, at.src(1) + 2 * pair, 8);
      continue;
    }
    const std::byte* from = shared_.load(at.by((13 * pair + 6) % kWarpSize), address, 8);
    for (int i = 0; i < 2; ++i) {
      std::memcpy(at.dst(0) + (at.inst.mode == 0 ? 8 * row + column + i : 8 * (column + i) + row), from + 4 * i, 4);
    }
  }
}

void Block::simd_multiply(const Current& at) {
  at.need_whole_warp();
  std::array<std::array<float, 64>, 3> operands{};
  for (int i = 0; i < 3; ++i) std::memcpy(&operands[i], at.src(i), sizeof operands[i]);
  auto& [a, b, c] = operands;
  for (int row = 0; row < 8; ++row) {
    for (int k = 0; k < 8; ++k) {
      for (int column = 0; column < 8; ++column) c[8 * row + column] += a[8 * row + k] * b[8 * k + column];
    }
  }
  std::memcpy(at.dst(0), &c, sizeof c);
}

void Block::wgmma(const Current& at) {
  at.need_whole_warp();
  Warp& warp = at.warp;
  const int32_t group = warp.wgmma_committed + 1;
  ++warp.wgmma_issued;
  for (const int number : at.operands.wgmma_registers) {
    if (warp.wgmma_registers[number].fences_before == warp.wgmma_fences) {
      report(0, "no wgmma fence: fence_wgmma must come after the sums and the A fragment are set, and before this");
    }
    warp.wgmma_registers[number].group = group;
  }

  const Descriptor b(at.uniform(4));
  const bool accumulate = at.uniform(5) != 0;
  const uint32_t count = at.inst.dst.size() / 4;
  std::array<ProductTile, 32> tiles;
  for (uint32_t j = 0; j < count; ++j) {
    ProductTile& tile = tiles[j];
    std::array<std::array<uint16_t, 16>, 8> columns{};
    for (uint32_t i = 0; i < 16; ++i) {
      if (at.inst.imm == 0) {
        const uint32_t address = b.chunk(8 * j + i / 2, i % 2 * 16);
        std::memcpy(&columns[i / 2][i % 2 * 8], shared_.wgmma_read(at.by(0), address, group), 16);
      } else {
        const std::byte* row = shared_.wgmma_read(at.by(0), b.chunk(i, j / 8 * b.leading + j % 8 * 16), group);
        for (int n = 0; n < 8; ++n) std::memcpy(&columns[n][i], row + 2 * n, 2);
      }
    }
    tile.b = std::bit_cast<Columns>(columns);
    for (int r = 0; r < 4; ++r) {
      tile.d[r] = at.dst(4 * j + r);
      tile.c[r] = accumulate ? tile.d[r] : nullptr;
    }
  }
  multiply(static_cast<ir::MmaKind>(at.inst.mode), {at.src(0), at.src(1), at.src(2), at.src(3)}, tiles.data(), count);
}

void Block::track_wgmma_groups(const Current& at) {
  at.need_whole_warp();
  Warp& warp = at.warp;
  if (at.inst.op == Op::wgmma_fence) {
    ++warp.wgmma_fences;
  } else if (at.inst.op == Op::wgmma_commit) {
    ++warp.wgmma_committed;
  } else {
    warp.wgmma_finished = std::max<int32_t>(warp.wgmma_finished, warp.wgmma_committed - at.inst.imm);
    ordering_.wgmma_finished(warp.index, warp.wgmma_finished);
  }
}

void Block::touch_wgmma_registers(const Current& at) {
  for (const int number : at.operands.wgmma_registers) {
    WgmmaRegister& touched = at.warp.wgmma_registers[number];
    if (touched.group > at.warp.wgmma_finished) {
      report(std::countr_zero(at.warp.active), "wgmma not awaited: one that may still be running uses this register");
    }
    touched.fences_before = at.warp.wgmma_fences;
  }
}

}  // namespace bitmill::gpu::checker
