// Measures the two limits of a processor that docs/cpu.md compares with: reading memory, and int8 products.
#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <thread>
#include <vector>

#include "backends/cpu/cpu_device.h"
#include "backends/cpu/memory.h"
#include "base/parallel.h"

namespace bitmill::bench {
namespace {

constexpr int64_t kLine = 64;
constexpr int64_t kBytesEach = 512 << 20;
constexpr int64_t kRounds = 10'000'000;
constexpr int kProductsInARound = 12;

/// The shortest of a few runs of `body(thread)` on every thread at once.
template <class Body>
double best_seconds(int threads, const Body& body) {
  std::chrono::duration<double> best = std::chrono::hours(1);
  for (int run = 0; run < 5; ++run) {
    const auto start = std::chrono::steady_clock::now();
    parallel_for(threads, body, threads);
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  return best.count();
}

/// Touches every cache line, in several streams side by side.
void read_lines(const std::byte* data, int64_t streams) {
  const int64_t length = kBytesEach / kLine / streams * kLine - 5 * kLine;  // The streams fall in different sets.
  for (int64_t at = 0; at < length; at += kLine) {
    for (int64_t s = 0; s < streams; ++s) *reinterpret_cast<const volatile uint64_t*>(data + s * length + at);
  }
}

struct Products {
  std::string_view level;
  int bytes;  // of a vector
  void (*round)();
};

// Twelve independent products and sums of whatever the registers hold. No vector register outlives a call.
#define BITMILL_ROUND(instructions)                                                    \
  [] {                                                                                 \
    for (int64_t i = 0; i < kRounds; ++i)                                              \
        asm volatile(".irp n,4,5,6,7,8,9,10,11,12,13,14,15\n" instructions "\n.endr"); \
  }

const std::vector<Products>& products() {
  static const std::vector<Products> table{
#if defined(__x86_64__)
      {"avx512", 64, BITMILL_ROUND("vpdpbusd %zmm0, %zmm1, %zmm\\n")},
      {"avx-vnni", 32, BITMILL_ROUND("{vex} vpdpbusd %ymm0, %ymm1, %ymm\\n")},
      {"avx2", 32, BITMILL_ROUND("vpmaddubsw %ymm0, %ymm1, %ymm2\nvpaddw %ymm2, %ymm\\n, %ymm\\n")},
#endif
  };
  return table;
}

void run() {
  const int threads = usable_cores();
  const Buffer memory = cpu::allocate_pages(threads * kBytesEach);
  std::memset(memory.get(), 1, threads * kBytesEach);
  for (const int streams : {1, 2, 4, 8, 16}) {
    const double seconds =
        best_seconds(threads, [&](int64_t t) { read_lines(memory.get() + t * kBytesEach, streams); });
    fmt::print("{} threads, {:2} streams each: {:.1f} GB/s\n", threads, streams, 1e-9 * threads * kBytesEach / seconds);
  }
  for (const Products& p : products()) {
    if (std::ranges::count(cpu_levels(), p.level) == 0) continue;
    const double seconds = best_seconds(threads, [&](int64_t /*thread*/) { p.round(); });
    const double operations = 2.0 * p.bytes * kProductsInARound * kRounds * threads;
    fmt::print("{} threads, {}: {:.0f} GOP/s\n", threads, p.level, 1e-9 * operations / seconds);
  }
}

}  // namespace
}  // namespace bitmill::bench

int main() {
  try {
    bitmill::bench::run();
    return 0;
  } catch (const std::exception& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return 1;
  }
}
