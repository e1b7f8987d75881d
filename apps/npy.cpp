// Version 1.0 of the .npy format.
#include "apps/npy.h"

#include <utility>

#include "base/error.h"
#include "base/sizes.h"

namespace bitmill::cli {
namespace {

constexpr FileKind kNpy{"a .npy file", "\x93NUMPY", /*streams=*/true};
constexpr size_t kWriteBytes = 1 << 20;

std::string npy_header(const std::vector<int64_t>& shape) {
  std::string sizes;
  for (const int64_t size : shape) sizes += fmt::format("{}, ", size);
  std::string text = fmt::format("{{'descr': '<f4', 'fortran_order': False, 'shape': ({}), }}", sizes);
  constexpr size_t kPrefix = 10;
  text.resize(round_up(kPrefix + text.size() + 1, 64) - kPrefix - 1, ' ');
  text += '\n';
  std::string header("\x93NUMPY\x01\x00", 8);
  header += static_cast<char>(text.size() & 0xFFU);
  header += static_cast<char>(text.size() >> 8U);
  return header + text;
}

}  // namespace

NpyWriter::NpyWriter(const std::string& path, const std::vector<int64_t>& shape)
    : file_(path, kNpy), pending_(npy_header(shape)) {
  for (const int64_t size : shape) missing_ = checked_mul(missing_, size);
}

void NpyWriter::write(std::span<const float> values) {
  missing_ -= std::ssize(values);
  const std::string_view bytes(reinterpret_cast<const char*>(values.data()), values.size_bytes());
  if (pending_.size() + bytes.size() < kWriteBytes) {
    pending_ += bytes;
    return;
  }
  file_.append(std::exchange(pending_, {}));
  file_.append(bytes);
}

void NpyWriter::finish() {
  invariant(missing_ == 0, "a .npy file gets as many values as its shape says");
  file_.append(pending_);
  file_.publish();
}

}  // namespace bitmill::cli
