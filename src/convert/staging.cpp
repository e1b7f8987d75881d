#include "convert/staging.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <random>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/files.h"

namespace bitmill::convert {
namespace {

namespace fs = std::filesystem;

fs::path hidden_name_in(const fs::path& folder) {
  std::random_device random;
  return folder / fmt::format(".bitmill-{:08x}{:08x}.tmp", random(), random());
}

/// Absolute, through its links, and with no slash at the end.
fs::path resolved(const fs::path& path) {
  std::error_code error;
  const fs::path whole = fs::weakly_canonical(fs::absolute(path), error);
  if (error) fail(ErrorKind::bad_file, "cannot create {}: {}", path.string(), error.message());
  return whole.has_filename() ? whole : whole.parent_path();
}

}  // namespace

StagedFile::StagedFile(const fs::path& folder, fs::path label, [[maybe_unused]] Naming naming)
    : label_(std::move(label)) {
#if defined(O_TMPFILE)
  if (naming == Naming::none_if_possible) descriptor_ = open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
  if (descriptor_ >= 0) {
    if (access(handle().c_str(), F_OK) == 0) return;
    close(descriptor_);  // without /proc it could never be given a name
  }
#endif
  hidden_ = hidden_name_in(folder);
  descriptor_ = open(hidden_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor_ < 0) fail_to("create");
}

StagedFile::~StagedFile() {
  close(descriptor_);
  if (!hidden_.empty()) unlink(hidden_.c_str());
}

void StagedFile::resize(int64_t bytes) const {
#if defined(__linux__)
  if (fallocate(descriptor_, 0, 0, bytes) != 0 && (errno == ENOSPC || errno == EDQUOT)) {
    fail_to(fmt::format("write the {} bytes of", bytes));
  }
#endif
  if (ftruncate(descriptor_, bytes) != 0) fail_to(fmt::format("write the {} bytes of", bytes));
}

void StagedFile::write(int64_t offset, std::string_view bytes) const {
  while (!bytes.empty()) {
    const std::string_view piece = bytes.substr(0, size_t{1} << 30);  // macOS refuses 2 GiB at once
    const ssize_t written = pwrite(descriptor_, piece.data(), piece.size(), offset);
    if (written < 0 && errno != EINTR) fail_to("write");
    if (written <= 0) continue;
    bytes.remove_prefix(written);
    offset += written;
  }
}

void StagedFile::flush() const {
  if (fsync(descriptor_) != 0 && errno != EINVAL) fail_to("write");
}

void StagedFile::publish(const fs::path& path) {
  if (hidden_.empty()) {
    const auto link_as = [&](const fs::path& name) {
      return linkat(AT_FDCWD, handle().c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0;
    };
    if (link_as(path)) return;
    // A link replaces nothing, so the file has a hidden name for a moment.
    const fs::path name = errno == EEXIST ? hidden_name_in(path.parent_path()) : path;
    if (!link_as(name)) fail_to("create");
    hidden_ = name;
  }
  if (std::rename(hidden_.c_str(), path.c_str()) != 0) fail_to("create");
  hidden_.clear();
}

std::string StagedFile::handle() const { return fmt::format("/proc/self/fd/{}", descriptor_); }

void StagedFile::fail_to(std::string_view action) const {
  const int cause = errno;
  fail(ErrorKind::bad_file, "cannot {} {}: {}", action, label_.string(), std::generic_category().message(cause));
}

fs::path file_behind(const fs::path& path) {
  std::error_code ignored;
  if (!path.has_filename() || (fs::exists(path, ignored) && !fs::is_regular_file(path, ignored))) {
    fail(ErrorKind::bad_file, "{} is not a regular file; name the GGUF file to write", path.string());
  }
  return resolved(path);
}

StagedFolder::StagedFolder(const fs::path& path, Naming naming) : path_(resolved(path)), naming_(naming) {
  std::error_code ignored;
  exists_ = fs::exists(fs::symlink_status(path_, ignored));
  if (exists_ && !(fs::is_directory(path_, ignored) && fs::is_empty(path_, ignored))) {
    fail(ErrorKind::bad_file, "{} exists and is not an empty folder; remove it or name another", path.string());
  }
}

StagedFile& StagedFolder::add(const std::string& name) {
  StagedFile& file = files_.emplace_back(exists_ ? path_ : path_.parent_path(), path_ / name, naming_);
  names_.push_back(name);
  return file;
}

void StagedFolder::publish() {
  for (const StagedFile& file : files_) file.flush();
  const fs::path folder = exists_ ? path_ : hidden_name_in(path_.parent_path());
  std::error_code error;
  size_t done = 0;
  try {
    for (; done < files_.size(); ++done) {
      const fs::path file = folder / names_[done];
      if (fs::exists(file, error)) fail(ErrorKind::bad_file, "another program has just written {}", file.string());
      make_folders(file.parent_path());
      files_[done].publish(file);
    }
    // This fails, and so destroys nothing, if the name has meanwhile been taken by a folder with files in it.
    if (!exists_) fs::rename(folder, path_, error);
    if (error) fail(ErrorKind::bad_file, "cannot create {}: {}", path_.string(), error.message());
  } catch (...) {
    while (done > 0) fs::remove(folder / names_[--done], error);
    if (!exists_) fs::remove_all(folder, error);
    throw;
  }
}

}  // namespace bitmill::convert
