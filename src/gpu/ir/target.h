// What a kernel generator may know about a GPU.
#pragma once

namespace bitmill::gpu {

enum class Arch {
  sm_80,   // any card from Ampere on
  sm_90a,  // Hopper alone: bulk copies, wgmma, dependent launch
  apple,   // Apple GPUs: weights in their file layout, no copy engines, and no word between blocks
};

struct Target {
  Arch arch = Arch::sm_80;
  int sm_count = 0;
  int shared_bytes_per_block = 0;  // the most that one block may have
  bool has_simd_matrix = false;    // without it, the Apple kernels use only ops that PTX has too

  [[nodiscard]] constexpr bool is_hopper() const { return arch == Arch::sm_90a; }
  [[nodiscard]] constexpr bool is_apple() const { return arch == Arch::apple; }
};

constexpr int kWarpSize = 32;
constexpr Target kH100{Arch::sm_90a, 132, 227 << 10};
constexpr Target kRtx4090{Arch::sm_80, 128, 99 << 10};
/// Metal does not tell the number of cores, which is 7 to 80. It only steers how small problems are spread.
constexpr Target kApple{Arch::apple, 16, 32 << 10, true};

}  // namespace bitmill::gpu
