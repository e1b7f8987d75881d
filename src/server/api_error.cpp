#include "server/api_error.h"

#include <new>

#include "base/error.h"
#include "server/json_text.h"

namespace bitmill::server {

ApiError ApiError::current() {
  try {
    throw;
  } catch (const ApiError& error) {
    return error;
  } catch (const Error& error) {
    const bool is_ours = error.kind() != ErrorKind::invalid_argument && error.kind() != ErrorKind::unsupported;
    return {is_ours ? 500 : 400, error.what()};
  } catch (const std::bad_alloc&) {
    return {500, "the host is out of memory"};
  } catch (const std::exception& error) {
    return {500, error.what()};
  }
}

std::string ApiError::json() const {
  const auto or_null = [](const std::string& text) { return text.empty() ? "null" : json_string(text); };
  const char* type = status_ >= 500 ? "server_error" : status_ == 429 ? "rate_limit_error" : "invalid_request_error";
  return fmt::format(R"({{"error":{{"message":{},"type":"{}","param":{},"code":{}}}}})", json_string(what()), type,
                     or_null(param_), or_null(code_));
}

}  // namespace bitmill::server
