// Output that appears whole or not at all, and never in the place of something else. Every failure is a `bad_file`
// error with the output's name and the reason.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace bitmill {

/// An output replaces only a file that is empty or of its own kind, and that is not read-only.
struct FileKind {
  std::string_view name;       // as in "a GGUF file"
  std::string_view signature;  // how every such file starts; empty for our own files in a cache
  bool streams = false;        // it is only appended to, so that a pipe or a terminal can take it
};

/// What a file is called until it is published.
enum class Naming {
  none_if_possible,  // it then vanishes with its process, however that ends
  hidden,            // only the destructor removes it
  resumable,         // PATH.incomplete, which stays, and which the next such file takes up
};

class StagedFile {
 public:
  /// Through a link, it is the file that is replaced and not the link.
  StagedFile(const std::filesystem::path& path, const FileKind& kind, Naming naming = Naming::none_if_possible);
  ~StagedFile();
  StagedFile(const StagedFile&) = delete;
  StagedFile& operator=(const StagedFile&) = delete;

  [[nodiscard]] int64_t size() const;
  /// Cuts it, or fills it up with zeros. Where the system allows, a disk without room shows here.
  void resize(int64_t bytes) const;
  /// Safe from any thread.
  void write(int64_t offset, std::string_view bytes) const;
  void append(std::string_view bytes) const;
  /// Waits until the disk has it all, and gives it its name.
  void publish();

 private:
  friend class StagedFolder;
  StagedFile(std::filesystem::path label, const std::filesystem::path& folder, Naming naming);

  void open_draft(const std::filesystem::path& folder);
  void require_replaceable() const;
  void flush() const;
  void name_as(const std::filesystem::path& path);
  [[nodiscard]] std::string handle() const;

  std::filesystem::path label_;   // as the user wrote it
  std::filesystem::path target_;  // behind any links
  std::filesystem::path draft_;   // empty while it has no name
  std::string kind_;
  std::string signature_;
  Naming naming_;
  bool is_stream_ = false;
  int descriptor_ = -1;
};

/// A whole file at once.
void write_file(const std::filesystem::path& path, std::string_view bytes, const FileKind& kind = {});

class StagedFolder {
 public:
  /// `path` must be new or an empty folder.
  explicit StagedFolder(const std::filesystem::path& path, Naming naming = Naming::none_if_possible);

  const StagedFile& add(const std::string& name);
  /// A new folder appears at once. An empty one gets its files in the order of `add`. All are flushed before the first
  /// has a name, which keeps short the moment in which a kill would leave some of them.
  void publish();

 private:
  std::filesystem::path path_;
  Naming naming_;
  bool exists_;
  std::vector<std::pair<std::string, std::unique_ptr<StagedFile>>> files_;
};

}  // namespace bitmill
