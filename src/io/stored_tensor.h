// A tensor as it lies in a mapped file.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "quant/matrix.h"

namespace bitmill {

struct StoredTensor {
  std::string name;
  std::vector<int64_t> shape;  // in weights, row-major `[..., N, K]`: the reverse of GGUF's order
  std::string type;            // the format's name, or the file's name for a type that cannot be decoded
  int64_t bytes = 0;           // with its scales; 0 if the type's size is unknown
  /// Every leading axis is folded into `rows`, so a vector is one row and a stack `[E, N, K]` is E x N rows.
  /// `matrix.format` is null if the tensor cannot be decoded.
  Matrix matrix;
  std::string refusal;  // then, why not

  /// Entry `index` of the first axis: one expert of a stack.
  [[nodiscard]] Matrix expert(int64_t index) const;
  [[nodiscard]] std::vector<float> to_floats() const;
  /// "[8, 1536, 576]"
  [[nodiscard]] std::string shape_text() const;

  /// For readers: checks `shape` against the limits, and sets the rows and columns of `matrix` from it.
  void fold_shape(std::string_view source);
};

}  // namespace bitmill
