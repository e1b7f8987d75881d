#include "base/staging.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <random>
#include <system_error>

#include "base/error.h"
#include "base/files.h"

namespace bitmill {
namespace {

namespace fs = std::filesystem;

constexpr size_t kLongestWrite = size_t{1} << 30;  // macOS refuses 2 GiB at once

fs::path hidden_name_in(const fs::path& folder) {
  std::random_device random;
  return folder / fmt::format(".bitmill-{:08x}{:08x}.tmp", random(), random());
}

/// Absolute, with no slash at the end, and through its links: also a last one that points at nothing yet.
fs::path resolved(const fs::path& path) {
  if (path.empty()) fail(ErrorKind::bad_file, "the output has no name");
  std::error_code error;
  fs::path whole = fs::weakly_canonical(fs::absolute(path), error);
  if (error) fail(ErrorKind::bad_file, "cannot create {}: {}", path.string(), error.message());
  if (!whole.has_filename()) whole = whole.parent_path();
  const fs::path link = fs::read_symlink(whole, error);
  return error ? whole : resolved(whole.parent_path() / link);  // a loop of links has failed above
}

/// Also a descriptor that the caller has opened for us, whatever lies behind it.
bool is_stream(const fs::path& path) {
  std::error_code ignored;
  return fs::is_fifo(path, ignored) || fs::is_character_file(path, ignored) || path == "/dev/stdout" ||
         path.parent_path() == "/dev/fd" || path.parent_path() == "/proc/self/fd";
}

bool starts_with(const fs::path& path, std::string_view signature) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rb"), &std::fclose);
  std::string start(signature.size(), '\0');
  return file && std::fread(start.data(), 1, start.size(), file.get()) == start.size() && start == signature;
}

}  // namespace

StagedFile::StagedFile(const fs::path& path, const FileKind& kind, Naming naming)
    : label_(path), kind_(kind.name), signature_(kind.signature), naming_(naming) {
  if (kind.streams && is_stream(path)) {
    is_stream_ = true;
    descriptor_ = open(path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
    if (descriptor_ < 0) fail_on_file("write", label_);
    return;
  }
  if (!path.empty() && !path.has_filename()) fail(ErrorKind::bad_file, "{} is not a regular file", path.string());
  target_ = resolved(path);
  require_replaceable();
  open_draft(target_.parent_path());
}

StagedFile::StagedFile(fs::path label, const fs::path& folder, Naming naming)
    : label_(std::move(label)), naming_(naming) {
  open_draft(folder);
}

StagedFile::~StagedFile() {
  close(descriptor_);
  if (!draft_.empty() && naming_ != Naming::resumable) unlink(draft_.c_str());
}

void StagedFile::open_draft(const fs::path& folder) {
#if defined(O_TMPFILE)
  if (naming_ == Naming::none_if_possible) descriptor_ = open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
  if (descriptor_ >= 0) {
    if (access(handle().c_str(), F_OK) == 0) return;
    close(descriptor_);  // without /proc it could never be given a name
  }
#endif
  const bool resumes = naming_ == Naming::resumable;
  draft_ = resumes ? fs::path(label_.string() + ".incomplete") : hidden_name_in(folder);
  descriptor_ = open(draft_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | (resumes ? 0 : O_EXCL), 0666);
  if (descriptor_ < 0) fail_on_file("create", label_);
}

void StagedFile::require_replaceable() const {
  struct stat status{};
  if (stat(target_.c_str(), &status) != 0) return;
  const auto refuse = [&](std::string_view what) {
    fail(ErrorKind::bad_file, "{} exists and is {}; remove it or name another output", label_.string(), what);
  };
  if (!S_ISREG(status.st_mode)) refuse("not a regular file");
  if (status.st_size > 0 && !starts_with(target_, signature_)) refuse("not " + kind_);
  if ((status.st_mode & 0222U) == 0 || access(target_.c_str(), W_OK) != 0) refuse("read-only");
}

int64_t StagedFile::size() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) fail_on_file("measure", label_);
  return status.st_size;
}

void StagedFile::resize(int64_t bytes) const {
  const std::string action = fmt::format("write the {} bytes of", bytes);
#if defined(__linux__)
  if (fallocate(descriptor_, 0, 0, bytes) != 0 && (errno == ENOSPC || errno == EDQUOT)) fail_on_file(action, label_);
#endif
  if (ftruncate(descriptor_, bytes) != 0) fail_on_file(action, label_);
}

void StagedFile::write(int64_t offset, std::string_view bytes) const {
  while (!bytes.empty()) {
    const std::string_view piece = bytes.substr(0, kLongestWrite);
    const ssize_t written = is_stream_ ? ::write(descriptor_, piece.data(), piece.size())
                                       : pwrite(descriptor_, piece.data(), piece.size(), offset);
    if (written < 0 && errno != EINTR) fail_on_file("write", label_);
    if (written <= 0) continue;
    bytes.remove_prefix(written);
    offset += written;
  }
}

void StagedFile::append(std::string_view bytes) const { write(size(), bytes); }

void StagedFile::flush() const {
  if (fsync(descriptor_) != 0 && errno != EINVAL) fail_on_file("write", label_);
}

void StagedFile::publish() {
  if (is_stream_) return;
  flush();  // or a crash could leave the name without the bytes
  require_replaceable();
  if (struct stat earlier{}; stat(target_.c_str(), &earlier) == 0) fchmod(descriptor_, earlier.st_mode & 0777U);
  name_as(target_);
}

void StagedFile::name_as(const fs::path& path) {
  if (draft_.empty()) {
    const auto link_as = [&](const fs::path& name) {
      return linkat(AT_FDCWD, handle().c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0;
    };
    if (link_as(path)) return;
    // A link replaces nothing, so the file has a hidden name for a moment.
    const fs::path name = errno == EEXIST ? hidden_name_in(path.parent_path()) : path;
    if (!link_as(name)) fail_on_file("create", label_);
    draft_ = name;
  }
  if (std::rename(draft_.c_str(), path.c_str()) != 0) fail_on_file("create", label_);
  draft_.clear();
}

std::string StagedFile::handle() const { return fmt::format("/proc/self/fd/{}", descriptor_); }

void write_file(const fs::path& path, std::string_view bytes, const FileKind& kind) {
  StagedFile file(path, kind);
  file.append(bytes);
  file.publish();
}

StagedFolder::StagedFolder(const fs::path& path, Naming naming) : path_(resolved(path)), naming_(naming) {
  std::error_code ignored;
  exists_ = fs::exists(path_, ignored);
  if (exists_ && !(fs::is_directory(path_, ignored) && fs::is_empty(path_, ignored))) {
    fail(ErrorKind::bad_file, "{} exists and is not an empty folder; remove it or name another", path.string());
  }
}

const StagedFile& StagedFolder::add(const std::string& name) {
  std::unique_ptr<StagedFile> file(new StagedFile(path_ / name, exists_ ? path_ : path_.parent_path(), naming_));
  return *files_.emplace_back(name, std::move(file)).second;
}

void StagedFolder::publish() {
  for (const auto& [name, file] : files_) file->flush();
  const fs::path folder = exists_ ? path_ : hidden_name_in(path_.parent_path());
  std::error_code error;
  size_t done = 0;
  try {
    for (; done < files_.size(); ++done) {
      const fs::path file = folder / files_[done].first;
      if (fs::exists(file, error)) fail(ErrorKind::bad_file, "another program has just written {}", file.string());
      make_folders(file.parent_path());
      files_[done].second->name_as(file);
    }
    // This fails, and so destroys nothing, if the name has meanwhile been taken by a folder with files in it.
    if (!exists_) fs::rename(folder, path_, error);
    if (error) fail(ErrorKind::bad_file, "cannot create {}: {}", path_.string(), error.message());
  } catch (...) {
    while (done > 0) fs::remove(folder / files_[--done].first, error);
    if (!exists_) fs::remove_all(folder, error);
    throw;
  }
}

}  // namespace bitmill
