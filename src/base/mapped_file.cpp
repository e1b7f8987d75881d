#include "base/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/sizes.h"

namespace bitmill {

MappedFile::MappedFile(std::filesystem::path path) : path_(std::move(path)) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int descriptor = open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) {
    const int cause = errno;
    fail(ErrorKind::bad_file, "cannot open {}: {}", path_.string(), std::generic_category().message(cause));
  }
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
}

MappedFile::~MappedFile() {
  if (data_ != nullptr) munmap(data_, size_);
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
