// What a kernel generator may know about a GPU.
#pragma once

namespace bitmill::gpu {

enum class Arch {
  sm_80,   // any card from Ampere on
  sm_90a,  // Hopper alone: bulk copies, wgmma, dependent launch
};

struct Target {
  Arch arch = Arch::sm_80;
  int sm_count = 0;
  int shared_bytes_per_block = 0;  // the most that one block may have

  [[nodiscard]] constexpr bool is_hopper() const { return arch == Arch::sm_90a; }
};

constexpr int kWarpSize = 32;
constexpr Target kH100{Arch::sm_90a, 132, 227 << 10};
constexpr Target kRtx4090{Arch::sm_80, 128, 99 << 10};

}  // namespace bitmill::gpu
