// A read-only file, mapped into memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string_view>

#include "base/fault_guard.h"

namespace bitmill {

/// If the file is cut meanwhile, what is gone reads as zeros. So whoever has read from it calls `require_intact` before
/// trusting the result.
class MappedFile {
 public:
  /// Throws `bad_file` unless `path` is a regular file that can be read. An empty file gives no bytes.
  explicit MappedFile(std::filesystem::path path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::span<const std::byte> bytes() const { return {data_, size_}; }
  [[nodiscard]] std::string_view text() const { return {reinterpret_cast<const char*>(data_), size_}; }

  /// Drops the whole pages of `range` from this process's resident memory. They stay readable, at the cost of a page
  /// fault. A range outside the file is ignored.
  void release(std::span<const std::byte> range) const;

  /// Throws `bad_file` if the file has been cut or written to since it was opened. One that was only renamed, removed,
  /// or replaced by a rename still reads as it did.
  void require_intact() const;
  /// The same for whichever open file holds `address`, if any does.
  static void require_intact_at(const std::byte* address);

 private:
  struct Version {
    uint64_t device = 0;
    uint64_t inode = 0;
    int64_t modified = 0;  // in nanoseconds
  };

  std::filesystem::path path_;
  std::filesystem::path absolute_path_;
  Version version_;
  std::optional<FaultGuard> guard_;
  std::byte* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace bitmill
