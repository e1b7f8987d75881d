// A request that gets an error instead of an answer.
#pragma once

#include <exception>
#include <string>
#include <utility>

namespace bitmill::server {

/// Copies go to other threads, so each owns its message. Those of a `std::runtime_error` share it, under a count that
/// ThreadSanitizer cannot see.
struct ApiError : std::exception {
  ApiError(int http_status, std::string text, std::string field = {}, std::string error_code = {})
      : status(http_status), message(std::move(text)), param(std::move(field)), code(std::move(error_code)) {}

  /// What the exception that is being handled means for the client.
  static ApiError current();

  [[nodiscard]] const char* what() const noexcept override { return message.c_str(); }

  int status;
  std::string message;
  std::string param;  // the field at fault, or empty
  std::string code;   // one of OpenAI's, or empty
};

}  // namespace bitmill::server
