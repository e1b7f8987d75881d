#include "fuzz/harness/folder.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "fuzz/harness/heap_file.h"
#include "fuzz/harness/target.h"

namespace bitmill::fuzz {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kOpen = "\n==> ";
constexpr std::string_view kClose = " <==\n";
constexpr size_t kLongestName = 60;

bool is_file_name(std::string_view name) {
  constexpr std::string_view kAllowed = "abcdefghijklmnopqrstuvwxyz0123456789._-";
  return !name.empty() && name[0] != '.' && name.find_first_not_of(kAllowed) == std::string_view::npos;
}

struct Scratch {
  Scratch() {
    std::string pattern = (fs::temp_directory_path() / "bitmill-fuzz-XXXXXX").string();
    expect(mkdtemp(pattern.data()) != nullptr, "a temporary folder can be made");
    path = pattern;
  }
  ~Scratch() { rmdir(path.c_str()); }

  fs::path path;
};

std::string path_of(const File& file) { return Folder::path().native() + "/" + file.name; }

}  // namespace

std::vector<File> split_files(std::string_view input) {
  std::vector<File> files(1);
  size_t begin = 0;
  for (size_t at = 0; (at = input.find(kOpen, at)) != std::string_view::npos; ++at) {
    const std::string_view line = input.substr(at + kOpen.size(), kLongestName);
    const std::string_view name = line.substr(0, line.find(kClose));
    if (at < begin || name.size() == line.size() || !is_file_name(name)) continue;
    files.back().content = input.substr(begin, at - begin);
    files.push_back({std::string(name)});
    begin = at + kOpen.size() + name.size() + kClose.size();
  }
  files.back().content = input.substr(begin);
  if (files.size() > 1) files.erase(files.begin());
  return files;
}

std::string join_files(const std::vector<File>& files) {
  std::string input;
  for (const File& file : files) {
    if (!file.name.empty()) input.append(kOpen).append(file.name).append(kClose);
    input += file.content;
  }
  return input;
}

Folder::Folder(std::string_view input, bool add_weights) : files_(split_files(input)) {
  set_adding_weights(add_weights);
  for (const File& file : files_) {
    if (file.name.empty()) continue;
    const int descriptor = open(path_of(file).c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0600);
    expect(write(descriptor, file.content.data(), file.content.size()) == std::ssize(file.content),
           "a file is written");
    close(descriptor);
  }
}

Folder::~Folder() {
  for (const File& file : files_) unlink(path_of(file).c_str());
}

const fs::path& Folder::path() {
  static const Scratch scratch;
  return scratch.path;
}

fs::path Folder::model() const { return files_[0].name.starts_with("open") ? path() / files_[0].name : path(); }

std::string_view Folder::content(std::string_view name) const {
  const auto found = std::ranges::find(files_, name, &File::name);
  return found == files_.end() ? std::string_view() : found->content;
}

}  // namespace bitmill::fuzz
