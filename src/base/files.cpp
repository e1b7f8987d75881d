#include "base/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "base/error.h"

namespace bitmill {

namespace fs = std::filesystem;

void fail_on_file(std::string_view action, const fs::path& path) {
  const int cause = errno;
  fail(ErrorKind::bad_file, "cannot {} {}: {}", action, path.string(), std::generic_category().message(cause));
}

void make_folders(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) fail(ErrorKind::bad_file, "cannot create the folder {}: {}", folder.string(), error.message());
}

FileLock::FileLock(fs::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_on_file("create", path_);
}

FileLock::~FileLock() { close(descriptor_); }

bool FileLock::try_lock() {
  if (flock(descriptor_, LOCK_EX | LOCK_NB) == 0) return true;
  if (errno != EWOULDBLOCK && errno != EINTR) fail_on_file("lock", path_);
  return false;
}

}  // namespace bitmill
