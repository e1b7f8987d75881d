#include "backends/ref/ref_weights.h"

#include "base/parallel.h"

namespace bitmill::ref {

RefWeights::RefWeights(const Device& device, const WeightSource& source, Storage storage)
    : Weights(device, shape_of(source)) {
  if (storage == Storage::borrowed) {
    borrowed_ = source.parts;
    return;
  }
  const int64_t cols = shape().cols;
  decoded_.resize(shape().experts * shape().rows * cols);
  std::span<float> rest = decoded_;
  for (const Matrix& part : source.parts) {
    parallel_for(part.rows, [&](int64_t row) { decode_row(part, row, rest.subspan(row * cols, cols)); });
    rest = rest.subspan(part.rows * cols);
    if (source.consumed) source.consumed(part);
  }
}

std::span<const float> RefWeights::row(int64_t expert, int64_t index, std::vector<float>& scratch) const {
  const int64_t cols = shape().cols;
  if (borrowed_.empty()) return std::span(decoded_).subspan((expert * shape().rows + index) * cols, cols);
  const Matrix* part = &borrowed_[expert * shape().parts];
  for (; index >= part->rows; ++part) index -= part->rows;
  scratch.resize(cols);
  decode_row(*part, index, scratch);
  return scratch;
}

}  // namespace bitmill::ref
