// Usage: call_cost DEVICE. Prints the microseconds that the host spends in one small matmul of the C++ API: the least
// mean of many batches. bench/python_overhead.py makes the same call from Python.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <vector>

#include "bitmill/ops.h"

int main(int argc, char** argv) try {
  using namespace bitmill;
  using Clock = std::chrono::steady_clock;
  constexpr int64_t kRows = 32;
  constexpr int64_t kCols = 256;
  constexpr int kBatches = 300;
  constexpr int kCalls = 100;  // too few to fill a GPU's queue

  const Context context = Context(argc > 1 ? argv[1] : "auto", 1).on_stream(nullptr);
  const std::vector<std::byte> zeros(kRows * kCols / 32 * 34);
  const Weight w = Weight::prepare(context, {.format = "Q8_0", .rows = kRows, .cols = kCols, .codes = zeros});
  const auto x = context.allocate(4 * kCols);
  const auto y = context.allocate(4 * kRows);
  context.upload(x.get(), zeros.data(), 4 * kCols);

  auto least = Clock::duration::max();
  for (int batch = 0; batch < kBatches; ++batch) {
    const auto start = Clock::now();
    for (int i = 0; i < kCalls; ++i)
      matmul(context, {x.get(), DType::f32, 1, kCols}, w, {y.get(), DType::f32, 1, kRows});
    least = std::min(least, Clock::now() - start);
    context.synchronize();
  }
  std::printf("%.3f\n", std::chrono::duration<double, std::micro>(least).count() / kCalls);
} catch (const bitmill::Error& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
