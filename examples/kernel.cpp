// Writes a new GPU kernel, prints its PTX, runs it in the checker, and launches it if there is a GPU.
#include <bitmill/kernel.h>

#include <cmath>
#include <cstdio>
#include <vector>

using namespace bitmill::kernel;

/// y = x / |x| for each row. A block takes a row.
Kernel normalize_rows() {
  constexpr int kWarps = 4;
  Builder k("normalize_rows", 32 * kWarps);
  const U32 cols = k.scalar<uint32_t>("cols");
  const U32 thread = k.thread_index();
  const auto x = k.global<float>("x") + k.block_index() * cols;
  const auto y = k.global<float>("y") + k.block_index() * cols;

  const auto squares = k.variable<float>();
  k.loop(thread, cols, 32 * kWarps, [&](const U32& i) {
    const F32 v = (x + i).load();
    squares.set(fma(v, v, *squares));
  });

  const auto of_warps = k.shared<float>(kWarps);
  const F32 of_warp = warp_sum(*squares);
  k.when(thread % 32 == 0, [&] { (of_warps + thread / 32).store(of_warp); });
  k.sync_block();  // Take this out, and the checker names the lines that clash.
  F32 total;
  for (int warp = 0; warp < kWarps; ++warp) total = total + (of_warps + warp).load();

  const F32 scale = rsqrt(total);
  k.loop(thread, cols, 32 * kWarps, [&](const U32& i) { (y + i).store((x + i).load() * scale); });
  return k.finish();
}

/// Prints the largest difference from the same sums in double, and says whether it is only rounding.
bool try_on(const bitmill::Context& context, const Kernel& kernel) {
  constexpr int64_t kRows = 5;
  constexpr int64_t kCols = 1000;
  constexpr int64_t kBytes = kRows * kCols * 4;
  std::vector<float> in(kRows * kCols);
  std::vector<float> out(in.size());
  std::vector<double> squares(kRows);
  for (size_t i = 0; i < in.size(); ++i) {
    in[i] = std::sin(static_cast<float>(i)) * static_cast<float>(i);
    squares[i / kCols] += double{in[i]} * in[i];
  }

  const auto x = context.allocate(kBytes);
  const auto y = context.allocate(kBytes);
  context.upload(x.get(), in.data(), kBytes);
  kernel.launch(context, {kRows}, {{"x", x.get()}, {"y", y.get()}, {"cols", kCols}});
  context.download(out.data(), y.get(), kBytes);

  double worst = 0;
  for (size_t i = 0; i < in.size(); ++i) {
    const double error = std::abs(out[i] - in[i] / std::sqrt(squares[i / kCols]));
    if (std::isnan(error) || error > worst) worst = error;
  }
  std::printf("// on %s, the largest error is %.2g\n", context.device().c_str(), worst);
  return worst < 1e-7;
}

int main() try {
  const Kernel kernel = normalize_rows();
  std::fputs(kernel.ptx().c_str(), stdout);
  if (!try_on(bitmill::Context("sim"), kernel)) return 1;

  const bitmill::Context fastest;
  if (fastest.device().starts_with("cuda")) return try_on(fastest, kernel) ? 0 : 1;
  std::puts("// there is no NVIDIA GPU to launch it on");
} catch (const bitmill::Error& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
