#include "backends/metal/probe.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <type_traits>
#include <vector>

#include "base/error.h"
#include "ops/ops.h"
#include "quant/encode.h"

namespace bitmill::metal {
namespace {

constexpr int64_t kPromptRows = 35;  // enough for the kernels that use simdgroup matrices
using Floats = std::vector<float>;

class Probe {
 public:
  explicit Probe(Device& device) : device_(device) {}

  void matmul(const char* format) {
    constexpr int64_t kOutputs = 64;
    constexpr int64_t kInputs = 256;
    const Floats dense = draw(kOutputs * kInputs);
    const Matrix source{find_format("F32"), kOutputs, kInputs, {reinterpret_cast<const std::byte*>(dense.data())}};
    const OwnedMatrix stored = quantize(source, parse_format(format), 1);
    const std::unique_ptr<Weights> weights = device_.prepare({.parts = {stored.matrix}});
    for (const int64_t rows : {int64_t{1}, kPromptRows}) {
      const Floats x = draw(rows * kInputs);
      Floats expected(rows * kOutputs);
      Floats w(kInputs);
      for (int64_t n = 0; n < kOutputs; ++n) {
        decode_row(stored.matrix, n, w);
        for (int64_t m = 0; m < rows; ++m) expected[m * kOutputs + n] = dot(&x[m * kInputs], w.data(), kInputs);
      }
      const Tensor y = put(Floats(expected.size()), rows);
      check(Matmul{.x = put(x, rows), .w = {weights.get()}, .y = y}, y, expected, 1e-3,
            fmt::format("a matmul of {} rows in {}", rows, format));
    }
  }

  /// A prompt, and then one more token that reads it from the cache.
  void attention() {
    constexpr int64_t kRows = kPromptRows + 1;
    constexpr int64_t kDim = 64;
    constexpr float kScale = 0.125F;
    const Floats q = draw(kRows * kDim), k = draw(kRows * kDim), v = draw(kRows * kDim);
    Floats expected(kRows * kDim);
    for (int64_t row = 0; row < kRows; ++row) {
      Floats shares;
      for (int64_t key = 0; key <= row; ++key)
        shares.push_back(std::exp(kScale * dot(&q[row * kDim], &k[key * kDim], kDim)));
      const float total = std::accumulate(shares.begin(), shares.end(), 0.0F);
      for (int64_t i = 0; i < (row + 1) * kDim; ++i) expected[row * kDim + i % kDim] += shares[i / kDim] / total * v[i];
    }
    const KvLayout layout{.heads = 1, .head_dim = kDim};
    const KvCache cache{buffers_.emplace_back(device_.allocate(2 * device_.kv_page_bytes(layout))).get(), 2, layout};
    const auto step = [&](int32_t first, int32_t rows) {
      const auto part = [&](const Floats& all) { return Floats(&all[first * kDim], &all[first * kDim] + rows * kDim); };
      std::vector<int32_t> positions(rows);
      std::iota(positions.begin(), positions.end(), first);
      const Tensor y = put(Floats(rows * kDim), rows);
      const Attention op{.q = put(part(q), rows),
                         .k = put(part(k), rows),
                         .v = put(part(v), rows),
                         .y = y,
                         .cache = cache,
                         .batch = {.positions = put(positions, 1),
                                   .starts = put(std::vector{0, rows}, 1),
                                   .page_table = put(std::vector{1, 0}, 1),
                                   .single_rows = rows == 1 ? 1 : 0},
                         .scale = kScale};
      check(op, y, part(expected), 2e-3, fmt::format("attention of {} rows", rows));
    };
    step(0, kPromptRows);
    step(kPromptRows, 1);
  }

  void greedy_choice() {
    const Floats logits = draw(5000);
    const Tensor token = put(std::vector{-1}, 1);
    const Op op = Sample{.logits = put(logits, 1), .tokens = token};
    device_.run({&op, 1}, {});
    int32_t chosen = -1;
    device_.download(&chosen, token.data, sizeof chosen);
    if (chosen != std::ranges::max_element(logits) - logits.begin()) fail(ErrorKind::device, "it chose a wrong token");
  }

 private:
  static float dot(const float* a, const float* b, int64_t count) {
    return static_cast<float>(std::inner_product(a, a + count, b, 0.0));
  }

  Floats draw(int64_t count) {
    Floats values(count);
    for (float& value : values) value = std::uniform_real_distribution<float>(-2, 2)(random_);
    return values;
  }

  template <class T>
  Tensor put(const std::vector<T>& values, int64_t rows) {
    const int64_t bytes = std::ssize(values) * sizeof(T);
    void* const data = buffers_.emplace_back(device_.allocate(bytes)).get();
    device_.upload(data, values.data(), bytes);
    return {data, std::is_same_v<T, float> ? DType::f32 : DType::i32, rows, std::ssize(values) / rows};
  }

  /// `tolerance` is the relative L2 error that the self-test allows the op.
  void check(const Op& op, const Tensor& y, const Floats& expected, double tolerance, std::string_view what) {
    device_.run({&op, 1}, {});
    Floats errors(expected.size());
    const int64_t count = std::ssize(expected);
    device_.download(errors.data(), y.data, count * size_of(DType::f32));
    for (int64_t i = 0; i < count; ++i) errors[i] -= expected[i];
    const double error =
        std::sqrt(dot(errors.data(), errors.data(), count) / dot(expected.data(), expected.data(), count));
    if (!(error <= tolerance)) fail(ErrorKind::device, "it gave {} with a relative error of {:.2g}", what, error);
  }

  Device& device_;
  std::vector<Buffer> buffers_;
  std::minstd_rand random_;
};

}  // namespace

void probe(Device& device) {
  Probe probe(device);
  for (const char* format : {"mlx-4", "Q6_K", "IQ4_XS"}) probe.matmul(format);  // masked, split and looked-up codes
  probe.attention();
  probe.greedy_choice();
}

}  // namespace bitmill::metal
