#include "io/stored_tensor.h"

#include <algorithm>

#include "base/error.h"
#include "io/limits.h"

namespace bitmill {

Matrix StoredTensor::expert(int64_t index) const {
  if (shape.size() < 3 || index < 0 || index >= shape[0]) {
    fail(ErrorKind::bad_file, "tensor {} of shape {} has no expert {}", name, shape_text(), index);
  }
  const int64_t rows = matrix.rows / shape[0];
  return matrix.row_range(index * rows, rows);
}

std::vector<float> StoredTensor::to_floats() const {
  if (matrix.format == nullptr) fail(ErrorKind::unsupported, "tensor {} {}", name, refusal);
  std::vector<float> values(matrix.rows * matrix.cols);
  if (values.empty()) return values;
  for (int64_t row = 0; row < matrix.rows; ++row) {
    decode_row(matrix, row, std::span(values).subspan(row * matrix.cols, matrix.cols));
  }
  return values;
}

std::string StoredTensor::shape_text() const {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

void StoredTensor::fold_shape(std::string_view source) {
  if (std::ssize(shape) > limits::kRank) {
    fail(ErrorKind::bad_file, "{}: tensor {} has {} axes; the limit is {}", source, name, shape.size(), limits::kRank);
  }
  int64_t elements = 1;  // an empty axis counts as 1, so that it cannot hide an overflow of the others
  for (const int64_t size : shape) {
    if (size < 0 || size > limits::kElements / elements) {
      fail(ErrorKind::bad_file, "{} is corrupt: tensor {} has the impossible shape {}", source, name, shape_text());
    }
    elements *= std::max<int64_t>(size, 1);
  }
  matrix.cols = shape.empty() ? 1 : shape.back();
  matrix.rows = 1;
  for (size_t axis = 0; axis + 1 < shape.size(); ++axis) matrix.rows *= shape[axis];
}

}  // namespace bitmill
