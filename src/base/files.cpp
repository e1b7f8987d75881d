#include "base/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <random>
#include <system_error>
#include <utility>

#include "base/error.h"

namespace bitmill {

namespace fs = std::filesystem;

OutputFile::OutputFile(fs::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_to("create");
}

OutputFile::~OutputFile() { close(descriptor_); }

int64_t OutputFile::size() const {
  const off_t end = lseek(descriptor_, 0, SEEK_END);
  if (end < 0) fail_to("measure");
  return end;
}

void OutputFile::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const std::string_view piece = bytes.substr(0, size_t{1} << 30);  // macOS refuses 2 GiB at once
    const ssize_t written = write(descriptor_, piece.data(), piece.size());
    if (written < 0 && errno != EINTR) fail_to("write");
    if (written > 0) bytes.remove_prefix(written);
  }
}

void OutputFile::clear() {
  if (ftruncate(descriptor_, 0) != 0) fail_to("truncate");
}

void OutputFile::publish_as(const fs::path& target) {
  if (fsync(descriptor_) != 0 && errno != EINVAL) fail_to("write");
  if (std::rename(path_.c_str(), target.c_str()) != 0) fail_to("rename");
  path_ = target;
}

bool OutputFile::try_lock() {
  if (flock(descriptor_, LOCK_EX | LOCK_NB) == 0) return true;
  if (errno != EWOULDBLOCK && errno != EINTR) fail_to("lock");
  return false;
}

void OutputFile::fail_to(std::string_view action) const {
  const int cause = errno;
  fail(ErrorKind::bad_file, "cannot {} {}: {}", action, path_.string(), std::generic_category().message(cause));
}

void make_folders(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) fail(ErrorKind::bad_file, "cannot create the folder {}: {}", folder.string(), error.message());
}

void replace_file(const fs::path& path, const std::function<void(OutputFile&)>& write) {
  std::error_code ignored;
  if (fs::exists(path, ignored) && !fs::is_regular_file(path, ignored)) {
    OutputFile device(path);
    write(device);
    return;
  }
  // Through a link, it is the file that is replaced and not the link.
  const fs::path linked = fs::canonical(path, ignored);
  const fs::path& target = linked.empty() ? path : linked;
  const fs::path temporary = fmt::format("{}.{:08x}.tmp", target.string(), std::random_device()());
  OutputFile file(temporary);
  try {
    write(file);
    file.publish_as(target);
  } catch (...) {
    fs::remove(temporary, ignored);
    throw;
  }
}

}  // namespace bitmill
