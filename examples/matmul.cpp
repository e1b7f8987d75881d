// Usage: matmul_cpp FILE TENSOR [DEVICE]. Multiplies a row of ones by a tensor, and so prints the sum of each of its
// rows.
#include <bitmill/ops.h>

#include <cstdio>
#include <vector>

int main(int argc, char** argv) try {
  if (argc < 3) {
    std::fprintf(stderr, "usage: %s FILE TENSOR [DEVICE]\n", argv[0]);
    return 2;
  }
  const bitmill::Context context(argc > 3 ? argv[3] : "auto");
  const auto w = bitmill::Weight::prepare(context, bitmill::WeightFile(argv[1])[argv[2]]);

  const std::vector<float> ones(w.cols(), 1);
  std::vector<float> sums(w.rows());
  const auto x = context.allocate(4 * w.cols());
  const auto y = context.allocate(4 * w.rows());
  context.upload(x.get(), ones.data(), 4 * w.cols());
  bitmill::matmul(context, {x.get(), bitmill::DType::f32, 1, w.cols()}, w, {y.get(), bitmill::DType::f32, 1, w.rows()});
  context.download(sums.data(), y.get(), 4 * w.rows());
  for (const float sum : sums) std::printf("%g\n", sum);
} catch (const bitmill::Error& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
