// The exception that every bitmill function throws.
#pragma once

#include <stdexcept>
#include <string>

#define BITMILL_API __attribute__((visibility("default")))

namespace bitmill {

enum class ErrorKind {
  invalid_argument,  // a wrong shape, type, id or option
  bad_file,          // a file that is missing, cut off or malformed
  unsupported,       // valid input that this version cannot run
  out_of_memory,
  device,  // no driver, no such device, or a failure on it
  network,
};

/// `what()` is one line that says what went wrong, where, and what to do about it.
class BITMILL_API Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  [[nodiscard]] ErrorKind kind() const noexcept { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace bitmill
