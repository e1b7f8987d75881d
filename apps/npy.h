// Writes float32 arrays as NumPy files.
#pragma once

#include <cstdint>
#include <cstdio>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace bitmill::cli {

/// Takes the values in row-major order, in any pieces. A file at `path` is replaced only when `finish` succeeds.
class NpyWriter {
 public:
  NpyWriter(std::string path, const std::vector<int64_t>& shape);
  ~NpyWriter();
  NpyWriter(const NpyWriter&) = delete;
  NpyWriter& operator=(const NpyWriter&) = delete;

  void write(std::span<const float> values);
  void finish();

 private:
  void check(bool succeeded) const;

  std::string path_;
  std::string draft_;  // empty when writing straight to a pipe, a device or through a link
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_{nullptr, nullptr};
  int64_t missing_ = 1;
};

}  // namespace bitmill::cli
