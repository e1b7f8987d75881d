// Output that appears whole or not at all. Every failure is a `bad_file` error with the output's name and the reason.
#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <string>
#include <string_view>

namespace bitmill::convert {

/// A file with no name vanishes with its process, however that ends. Where the system has no such files, a hidden name
/// stands in, which only the destructor removes.
enum class Naming { none_if_possible, hidden };

class StagedFile {
 public:
  /// It lies in `folder`, and can be published within that file system. `label` is for errors.
  StagedFile(const std::filesystem::path& folder, std::filesystem::path label,
             Naming naming = Naming::none_if_possible);
  ~StagedFile();
  StagedFile(const StagedFile&) = delete;
  StagedFile& operator=(const StagedFile&) = delete;

  /// Fills it with zeros. Where the system allows, a disk without room shows here.
  void resize(int64_t bytes) const;
  /// Safe from any thread.
  void write(int64_t offset, std::string_view bytes) const;
  /// Waits until the disk has it all.
  void flush() const;
  /// Gives it its name, in place of any file of that name. Flush it first, or a crash may leave the name without the
  /// bytes.
  void publish(const std::filesystem::path& path);

 private:
  [[noreturn]] void fail_to(std::string_view action) const;
  [[nodiscard]] std::string handle() const;

  std::filesystem::path label_;
  std::filesystem::path hidden_;
  int descriptor_ = -1;
};

/// What a file written to `path` replaces: through a link, the file and not the link. Refuses a folder or a device.
std::filesystem::path file_behind(const std::filesystem::path& path);

class StagedFolder {
 public:
  /// `path` must be new or an empty folder.
  explicit StagedFolder(const std::filesystem::path& path, Naming naming = Naming::none_if_possible);

  StagedFile& add(const std::string& name);
  /// A new folder appears at once. An empty one gets its files in the order of `add`. All are flushed before the first
  /// has a name, which keeps short the moment in which a kill would leave some of them.
  void publish();

 private:
  std::filesystem::path path_;
  Naming naming_;
  bool exists_;
  std::deque<StagedFile> files_;
  std::deque<std::string> names_;
};

}  // namespace bitmill::convert
