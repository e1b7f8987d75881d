// Reads every tensor that a checkpoint claims to have.
#pragma once

#include <vector>

#include "fuzz/harness/target.h"
#include "io/checkpoint.h"

namespace bitmill::fuzz {

/// The first row and the last, which between them touch both ends of each stream.
inline void decode_ends(const Matrix& matrix) {
  if (matrix.rows == 0 || matrix.cols == 0) return;
  std::vector<float> row(matrix.cols);
  decode_row(matrix, 0, row);
  if (matrix.rows > 1) decode_row(matrix, matrix.rows - 1, row);
}

inline void read_tensors(const Checkpoint& checkpoint) {
  for (const StoredTensor& listed : checkpoint.tensors()) {
    attempt([&] {
      const StoredTensor& tensor = checkpoint.tensor(listed.name);
      expect(tensor.bytes == tensor.matrix.bytes(), "a tensor's size is that of its matrix");
      decode_ends(tensor.shape.size() < 3 ? tensor.matrix : tensor.expert(tensor.shape[0] - 1));
      if (tensor.bytes <= 16) expect(std::ssize(tensor.to_floats()) <= 8 * tensor.bytes, "a weight has a bit or more");
    });
  }
}

}  // namespace bitmill::fuzz
