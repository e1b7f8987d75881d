// Reads every tensor that a checkpoint claims to have.
#pragma once

#include <vector>

#include "fuzz/harness/target.h"
#include "io/checkpoint.h"
#include "quant/encode.h"
#include "quant/recode.h"

namespace bitmill::fuzz {

/// The first row and the last, which between them touch both ends of each stream.
inline void decode_ends(const Checkpoint& checkpoint, const Matrix& matrix) {
  if (matrix.rows == 0 || matrix.cols == 0) return;
  std::vector<float> row(matrix.cols);
  for (const int64_t end : {int64_t{0}, matrix.rows - 1}) {
    const OwnedMatrix one = checkpoint.unpack(matrix.row_range(end, 1));
    decode_row(one.matrix, 0, row);
    const Format& other = runnable(*matrix.format);
    if (&other != matrix.format && matrix.cols % other.block == 0)
      decode_row(quantize(one.matrix, other, 1).matrix, 0, row);
  }
}

inline void read_tensors(const Checkpoint& checkpoint) {
  for (const StoredTensor& listed : checkpoint.tensors()) {
    attempt([&] {
      const StoredTensor& tensor = checkpoint.tensor(listed.name);
      expect(tensor.bytes == tensor.matrix.bytes(), "a tensor's size is that of its matrix");
      decode_ends(checkpoint, tensor.shape.size() < 3 ? tensor.matrix : tensor.expert(tensor.shape[0] - 1));
      if (tensor.bytes > 16) return;
      const OwnedMatrix whole = checkpoint.unpack(tensor.matrix);
      expect(std::ssize(StoredTensor{.matrix = whole.matrix}.to_floats()) <= 8 * tensor.bytes,
             "a weight has a bit or more");
    });
  }
}

}  // namespace bitmill::fuzz
