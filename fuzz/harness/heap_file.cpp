#include "fuzz/harness/heap_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/mapped_file.h"

namespace bitmill {
namespace {

/// One file at a time lies at the start of this, and is wiped afterwards.
struct Weights {
  static constexpr int kFiller = 0x3C;  // in each float format, a small positive number

  std::vector<std::byte> bytes;
  size_t header = 0;
  bool wanted = false;
} weights;

}  // namespace

void fuzz::set_adding_weights(bool adding) {
  weights.wanted = adding;
  if (adding) weights.bytes.resize(4 << 20, std::byte{Weights::kFiller});
}

MappedFile::MappedFile(std::filesystem::path path) : path_(std::move(path)) {
  struct stat status{};
  if (stat(path_.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) {
    fail(ErrorKind::bad_file, "cannot open {}", path_.string());
  }
  const auto size = static_cast<size_t>(status.st_size);
  const bool is_model = path_.native().ends_with(".gguf") || path_.native().ends_with(".safetensors");
  if (weights.wanted && is_model && weights.header == 0 && size > 0 && size < weights.bytes.size()) {
    weights.header = size;
    data_ = weights.bytes.data();
    size_ = weights.bytes.size();
  } else if (size > 0) {
    data_ = new std::byte[size];
    size_ = size;
  }
  const int descriptor = open(path_.c_str(), O_RDONLY);
  invariant(read(descriptor, data_, size) == status.st_size, "a file is read");
  close(descriptor);
}

MappedFile::~MappedFile() {
  if (data_ != nullptr && data_ == weights.bytes.data()) {
    std::memset(data_, Weights::kFiller, std::exchange(weights.header, 0));
  } else {
    delete[] data_;
  }
}

void MappedFile::release(std::span<const std::byte> /*range*/) const {}
void MappedFile::require_intact() const {}

}  // namespace bitmill
