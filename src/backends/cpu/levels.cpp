// The table of instruction sets, and how to tell that the machine has each.
#include "backends/cpu/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace bitmill::cpu {

// clang-format off
namespace avx512 { Kernels kernels(); }
namespace avx_vnni { Kernels kernels(); }
namespace avx2 { Kernels kernels(); }
namespace neon { Kernels kernels(); }
namespace plain { Kernels kernels(); }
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
    {"avx512", "AVX-512 VNNI", has_avx512, avx512::kernels},
    {"avx-vnni", "AVX2 with AVX-VNNI", has_avx_vnni, avx_vnni::kernels},
    {"avx2", "AVX2", has_avx2, avx2::kernels},
#elif defined(__aarch64__)
    {"neon", "NEON with dot products", has_dot_product, neon::kernels},
#endif
    {"plain", "portable code", [] { return true; }, plain::kernels},
};

}  // namespace

std::span<const Level> all_levels() { return kLevels; }

}  // namespace bitmill::cpu
