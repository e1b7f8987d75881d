// Folders and locks. Every failure is a `bad_file` error with the path and the system's reason.
#pragma once

#include <filesystem>
#include <string_view>

namespace bitmill {

/// Says that `action` could not be done to `path`, for the reason in `errno`.
[[noreturn]] void fail_on_file(std::string_view action, const std::filesystem::path& path);

void make_folders(const std::filesystem::path& folder);

/// An exclusive advisory lock, held until this object or the process ends. Creates the file if need be.
class FileLock {
 public:
  explicit FileLock(std::filesystem::path path);
  ~FileLock();
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;

  /// False if another holds it.
  bool try_lock();

 private:
  std::filesystem::path path_;
  int descriptor_;
};

}  // namespace bitmill
