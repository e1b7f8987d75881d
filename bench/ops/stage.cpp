#include "bench/ops/stage.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/sizes.h"
#include "ops/operands.h"

namespace bitmill::bench {

using selftest::format_named;
using selftest::WeightSpec;

void Stage::next_case() {
  buffers_.clear();
  earlier_weights_ = std::exchange(weights_, {});
}

int64_t Stage::copies_for(double bytes) const {
  constexpr int64_t kMostCopies = 256;
  return std::clamp<int64_t>(std::lround(std::ceil(static_cast<double>(cold_bytes_) / bytes)), 1, kMostCopies);
}

Tensor Stage::output(DType type, int64_t rows, int64_t cols) {
  return {buffers_.emplace_back(device_.allocate(checked_mul(rows * size_of(type), cols))).get(), type, rows, cols};
}

Tensor Stage::normal(DType type, int64_t rows, int64_t cols) {
  constexpr int64_t kPoolValues = (1 << 21) + 1;
  const Matrix& pool =
      pools_.try_emplace(type, format_named(name_of(type)), 1, kPoolValues, 1.0F, random_).first->second.matrix();
  const Tensor tensor = output(type, rows, cols);
  const int64_t bytes = rows * cols * size_of(type);
  for (int64_t at = 0; at < bytes; at += pool.bytes()) {
    device_.upload(static_cast<std::byte*>(tensor.data) + at, pool.streams[0], std::min(pool.bytes(), bytes - at));
  }
  return tensor;
}

Tensor Stage::ints(int64_t rows, const std::vector<int32_t>& values) {
  const Tensor tensor = output(DType::i32, rows, std::ssize(values) / rows);
  device_.upload(tensor.data, values.data(), std::ssize(values) * size_of(DType::i32));
  return tensor;
}

std::vector<WeightView> Stage::weights(const WeightSpec& spec, bool in_place, int64_t copies) {
  if (in_place && (spec.gated || spec.parts.size() > 1)) {
    fail(ErrorKind::invalid_argument, "weights used in place have one part");
  }
  std::string key = fmt::format("{} {} {} {} {}", spec.cols, spec.experts, spec.gated, in_place, copies);
  for (const auto& part : spec.parts) key += fmt::format(" {} {}", part.format, part.rows);
  weights_.insert(earlier_weights_.extract(key));
  Copies& made = weights_[key];
  if (made.weights.empty()) {
    const selftest::RandomWeights host(spec, random_);
    Copies fresh;
    for (int64_t i = 0; i < copies; ++i) {
      fresh.weights.push_back(in_place ? place_and_borrow(host.source(), fresh.borrowed)
                                       : device_.prepare(host.source()));
    }
    made = std::move(fresh);
  }
  std::vector<WeightView> views;
  for (const auto& one : made.weights) views.push_back({one.get()});
  return views;
}

std::unique_ptr<Weights> Stage::place_and_borrow(WeightSource source, std::vector<Buffer>& buffers) {
  for (int s = 0; s < kMaxStreams; ++s) {
    const int64_t bytes = source.parts[0].rows * source.parts[0].row_bytes(s);
    if (bytes == 0) continue;
    std::byte* at = buffers.emplace_back(device_.allocate(bytes * source.experts)).get();
    for (Matrix& part : source.parts) {
      device_.upload(at, part.streams[s], bytes);
      part.streams[s] = at;
      at += bytes;
    }
  }
  return device_.borrow(source);
}

}  // namespace bitmill::bench
