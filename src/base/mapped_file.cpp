#include "base/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <map>
#include <mutex>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/files.h"
#include "base/sizes.h"

namespace bitmill {
namespace {

struct OpenFiles {
  std::mutex mutex;
  std::map<const std::byte*, const MappedFile*> by_end;
};

/// Never destroyed, since a host's static object may hold a file.
OpenFiles& open_files() {
  static auto* const files = new OpenFiles;
  return *files;
}

int64_t modified_at(const struct stat& status) {
#if defined(__APPLE__)
  const timespec& time = status.st_mtimespec;
#else
  const timespec& time = status.st_mtim;
#endif
  return static_cast<int64_t>(static_cast<uint64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec);
}

}  // namespace

MappedFile::MappedFile(std::filesystem::path path) : path_(std::move(path)) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int descriptor = open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) fail_on_file("open", path_);
  struct stat status{};
  const bool regular = fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode);
  size_ = regular ? static_cast<size_t>(status.st_size) : 0;
  void* const address = size_ > 0 ? mmap(nullptr, size_, PROT_READ, MAP_SHARED, descriptor, 0) : nullptr;
  const int cause = errno;
  close(descriptor);
  if (!regular) fail(ErrorKind::bad_file, "{} is not a regular file", path_.string());
  if (address == MAP_FAILED) {
    fail(cause == ENOMEM ? ErrorKind::out_of_memory : ErrorKind::bad_file, "cannot map the {} bytes of {}: {}", size_,
         path_.string(), std::generic_category().message(cause));
  }
  data_ = static_cast<std::byte*>(address);
  if (data_ == nullptr) return;
  std::error_code ignored;
  absolute_path_ = std::filesystem::absolute(path_, ignored);
  version_ = {static_cast<uint64_t>(status.st_dev), status.st_ino, modified_at(status)};
  guard_.emplace(bytes());
  const std::scoped_lock lock(open_files().mutex);
  open_files().by_end.emplace(data_ + size_, this);
}

MappedFile::~MappedFile() {
  if (data_ == nullptr) return;
  const std::scoped_lock lock(open_files().mutex);
  open_files().by_end.erase(data_ + size_);
  guard_.reset();
  munmap(data_, size_);
}

void MappedFile::require_intact() const {
  if (!guard_) return;
  // A cut within the last page, or a copy that has already filled the file again, raises no fault. The file is found by
  // its name, since a model may have more shards than a process may have descriptors.
  struct stat now{};
  const bool same_file = stat(absolute_path_.c_str(), &now) == 0 && now.st_ino == version_.inode &&
                         static_cast<uint64_t>(now.st_dev) == version_.device;
  const bool written =
      same_file && (static_cast<size_t>(now.st_size) != size_ || modified_at(now) != version_.modified);
  if (!written && !guard_->tripped()) return;
  fail(ErrorKind::bad_file, "{} was cut, rewritten or lost while it was being read; try again once it is whole",
       path_.string());
}

void MappedFile::require_intact_at(const std::byte* address) {
  const std::scoped_lock lock(open_files().mutex);
  const auto found = open_files().by_end.upper_bound(address);
  if (found != open_files().by_end.end() && found->second->data_ <= address) found->second->require_intact();
}

void MappedFile::release(std::span<const std::byte> range) const {
  // Wraps to a huge offset if the range starts before the file.
  const size_t offset = reinterpret_cast<uintptr_t>(range.data()) - reinterpret_cast<uintptr_t>(data_);
  if (offset >= size_ || range.size() > size_ - offset) return;
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t first = round_up(offset, page);
  const size_t last = (offset + range.size()) / page * page;
  if (first < last) madvise(data_ + first, last - first, MADV_DONTNEED);
}

}  // namespace bitmill
