// A request that gets an error instead of an answer.
#pragma once

#include <stdexcept>
#include <string>
#include <utility>

namespace bitmill::server {

class ApiError : public std::runtime_error {
 public:
  /// `param` is the field at fault, and `code` one of OpenAI's. Either may be empty.
  ApiError(int status, const std::string& message, std::string param = {}, std::string code = {})
      : std::runtime_error(message), status_(status), param_(std::move(param)), code_(std::move(code)) {}

  /// What the exception that is being handled means for the client.
  static ApiError current();

  [[nodiscard]] int status() const { return status_; }
  /// In OpenAI's shape.
  [[nodiscard]] std::string json() const;

 private:
  int status_;
  std::string param_;
  std::string code_;
};

}  // namespace bitmill::server
