// Streams tensors from the mapped checkpoint through the encoder to their places in the output.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/staging.h"
#include "convert/convert.h"

namespace bitmill::convert {

/// A tensor of the output, and where its weights come from.
struct PlannedTensor {
  std::string name;
  std::vector<int64_t> shape;
  const Format* format = nullptr;
  std::array<int64_t, kMaxStreams> offsets{};  // in the output

  std::vector<Matrix> parts;  // of one shape, one above the other
  bool transposed = false;
  std::vector<int64_t> row_order;  // for each row of a part of the output, the source's; empty if the same
  std::vector<int64_t> column_order;
  std::function<float(float)> adjust;                // optional, and slow: for vectors
  std::shared_ptr<const std::vector<float>> values;  // what `parts` views, if no file does
  std::vector<float> importance;  // of each column of the output, for one expert after another; empty if there is none

  [[nodiscard]] int64_t cols() const { return transposed ? parts[0].rows : parts[0].cols; }
  [[nodiscard]] int64_t rows_of_part() const { return transposed ? parts[0].cols : parts[0].rows; }
  [[nodiscard]] int64_t rows() const { return rows_of_part() * std::ssize(parts); }
  [[nodiscard]] int64_t bytes(int stream) const { return rows() * format->row_bytes(stream, cols()); }
};

/// A thread holds half a million weights at a time, and gives back the mapped pages that it has read.
Summary write_tensors(const Checkpoint& checkpoint, const std::vector<PlannedTensor>& tensors, const StagedFile& file,
                      const Job& job);

}  // namespace bitmill::convert
