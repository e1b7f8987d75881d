// Version 1.0 of the .npy format.
#include "apps/npy.h"

#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/sizes.h"

namespace bitmill::cli {
namespace {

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

NpyWriter::NpyWriter(std::string path, const std::vector<int64_t>& shape) : path_(std::move(path)) {
  for (const int64_t size : shape) missing_ = checked_mul(missing_, size);
  std::error_code ignored;
  const auto status = std::filesystem::symlink_status(path_, ignored);
  if (!exists(status) || is_regular_file(status)) draft_ = fmt::format("{}.{}.part", path_, getpid());
  file_ = {std::fopen((draft_.empty() ? path_ : draft_).c_str(), "wb"), &std::fclose};
  check(file_ != nullptr);
  const std::string header = npy_header(shape);
  std::fwrite(header.data(), 1, header.size(), file_.get());  // buffered: a failure shows in the next call
}

NpyWriter::~NpyWriter() {
  if (!draft_.empty()) std::remove(draft_.c_str());
}

void NpyWriter::write(std::span<const float> values) {
  check(std::fwrite(values.data(), sizeof(float), values.size(), file_.get()) == values.size());
  missing_ -= static_cast<int64_t>(values.size());
}

void NpyWriter::finish() {
  invariant(missing_ == 0, "a .npy file gets as many values as its shape says");
  check(std::fclose(file_.release()) == 0);
  if (!draft_.empty()) check(std::rename(draft_.c_str(), path_.c_str()) == 0);
  draft_.clear();
}

void NpyWriter::check(bool succeeded) const {
  if (!succeeded) fail(ErrorKind::bad_file, "cannot write {}: {}", path_, std::generic_category().message(errno));
}

}  // namespace bitmill::cli
