// A request that gets an error instead of an answer.
#pragma once

#include <exception>
#include <string>
#include <utility>

namespace bitmill::server {

/// Copies go to other threads, so each owns its message. Those of a `std::runtime_error` share it, under a count that
/// ThreadSanitizer cannot see.
class ApiError : public std::exception {
 public:
  /// `param` is the field at fault, and `code` one of OpenAI's. Either may be empty.
  ApiError(int status, std::string message, std::string param = {}, std::string code = {})
      : status_(status), message_(std::move(message)), param_(std::move(param)), code_(std::move(code)) {}

  /// What the exception that is being handled means for the client.
  static ApiError current();

  [[nodiscard]] const char* what() const noexcept override { return message_.c_str(); }
  [[nodiscard]] int status() const { return status_; }
  /// In OpenAI's shape.
  [[nodiscard]] std::string json() const;

 private:
  int status_;
  std::string message_;
  std::string param_;
  std::string code_;
};

}  // namespace bitmill::server
