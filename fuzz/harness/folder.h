// One input as a folder of files. Each starts with a line "==> NAME <==", after a newline that is not part of any file.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace bitmill::fuzz {

struct File {
  std::string name;  // empty if the input has no such line, and so is one piece of text
  std::string content;
};

std::vector<File> split_files(std::string_view input);
std::string join_files(const std::vector<File>& files);

/// Holds the input's files on disk while it lives.
class Folder {
 public:
  /// With `add_weights`, made-up data follows a GGUF or safetensors file, so that an input need only hold the header.
  explicit Folder(std::string_view input, bool add_weights = false);
  ~Folder();
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;

  static const std::filesystem::path& path();
  /// The first file if its name starts with "open", and else the folder.
  [[nodiscard]] std::filesystem::path model() const;
  /// Empty if there is no such file.
  [[nodiscard]] std::string_view content(std::string_view name) const;

 private:
  std::vector<File> files_;
};

}  // namespace bitmill::fuzz
