// Writes float32 arrays as NumPy files.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/staging.h"

namespace bitmill::cli {

/// Takes the values in row-major order, in any pieces. An earlier .npy file at `path` is replaced only by `finish`.
class NpyWriter {
 public:
  NpyWriter(const std::string& path, const std::vector<int64_t>& shape);

  void write(std::span<const float> values);
  void finish();

 private:
  StagedFile file_;
  std::string pending_;  // so that short rows do not cost a system call each
  int64_t missing_ = 1;
};

}  // namespace bitmill::cli
