#include "io/stored_tensor.h"

#include "base/error.h"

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

}  // namespace bitmill
