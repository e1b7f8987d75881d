// Writing and locking files. Every failure is a `bad_file` error with the path and the system's reason.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string_view>

namespace bitmill {

/// Creates the file if need be, and writes at its end.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  [[nodiscard]] int64_t size() const;
  void append(std::string_view bytes);
  void clear();
  /// Flushes the file to the disk and renames it.
  void publish_as(const std::filesystem::path& target);
  /// Takes an exclusive advisory lock, held until this object or the process ends. False if another holds it.
  bool try_lock();

 private:
  [[noreturn]] void fail_to(std::string_view action) const;

  std::filesystem::path path_;
  int descriptor_;
};

void make_folders(const std::filesystem::path& folder);

/// Has `write` fill a temporary file that then takes the place of `path`, so that a failure leaves `path` as it was.
/// A device or a pipe is written directly.
void replace_file(const std::filesystem::path& path, const std::function<void(OutputFile&)>& write);

}  // namespace bitmill
