// How an encoder's rows become one vector.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace bitmill {

class Builder;

struct Pooling {
  enum class Kind { mean, first_token };
  Kind kind = Kind::mean;
  bool normalize = false;  // to unit length
  int64_t dimensions = 0;  // if not 0, the vector is then cut to this many
  /// Whoever tokenizes a text must put `prompt` before it and, with `lower_case`, lower both.
  std::string prompt;
  bool lower_case = false;

  /// `rows` is [tokens, width].
  [[nodiscard]] std::vector<float> apply(std::span<const float> rows, int64_t width) const;
};

/// From GGUF's `pooling_type`, or from the files of sentence-transformers.
Pooling read_pooling(Builder& model);

}  // namespace bitmill
