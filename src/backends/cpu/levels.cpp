// The table of instruction sets, and how to tell that the machine has each.
#include "backends/cpu/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace bitmill::cpu {

// clang-format off
namespace avx512 { Kernels kernels(); Kernels kernels_with_matrix_unit(); }
namespace avx_vnni { Kernels kernels(); }
namespace avx2 { Kernels kernels(); }
namespace neon { Kernels kernels(); }
namespace plain { Kernels kernels(); Kernels kernels_with_matrix_unit(); }
// clang-format on

namespace {

#if defined(__x86_64__)
// Every processor with AVX2 and FMA has F16C.
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

bool has_avx_vnni() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return has_avx2() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) != 0 && (eax & bit_AVXVNNI) != 0;
}

bool has_avx512() {
  return __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

/// Linux lets a process use the tile registers only once it has asked, since they enlarge every signal's frame.
bool may_use_tile_registers() {
#if defined(__linux__)
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

bool has_amx() {
  constexpr unsigned kBf16AndTiles = 1U << 22 | 1U << 24;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return has_avx512() && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 &&
         (edx & kBf16AndTiles) == kBf16AndTiles && may_use_tile_registers();
}
#elif defined(__aarch64__)
bool has_dot_product() {
#if defined(__linux__)
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(__ARM_FEATURE_DOTPROD)
  return true;
#else
  return false;
#endif
}
#endif

constexpr Level kLevels[] = {
#if defined(__x86_64__)
    {"amx", "AMX and AVX-512 VNNI", has_amx, avx512::kernels_with_matrix_unit},
    {"avx512", "AVX-512 VNNI", has_avx512, avx512::kernels},
    {"avx-vnni", "AVX2 with AVX-VNNI", has_avx_vnni, avx_vnni::kernels},
    {"avx2", "AVX2", has_avx2, avx2::kernels},
#elif defined(__aarch64__)
    {"neon", "NEON with dot products", has_dot_product, neon::kernels},
#endif
    {"plain", "portable code", [] { return true; }, plain::kernels},
    {"amx-emulated", "portable code that emulates AMX", [] { return true; }, plain::kernels_with_matrix_unit, true},
};

}  // namespace

std::span<const Level> all_levels() { return kLevels; }

}  // namespace bitmill::cpu
