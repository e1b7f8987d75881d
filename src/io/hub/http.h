// One HTTP exchange at a time over libcurl. The library is opened on first use: linking it would add some thirty shared
// libraries to every start, and keep the program from running where it is absent.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace bitmill::hub {

struct HttpResponse {
  int status = 0;                              // 0: no answer
  std::map<std::string, std::string> headers;  // names in lower case
  std::string redirect;                        // the absolute URL that a 3xx points to
  std::string failure;                         // empty if the exchange ran to its end
  bool transient = false;                      // whether that failure is of a kind that passes

  [[nodiscard]] std::string header(const std::string& name) const;
};

struct HttpRequest {
  std::string url;
  std::vector<std::string> headers;
  /// Gets the body of a 2xx answer, in pieces. Without it the request is a HEAD.
  std::function<void(const HttpResponse&, std::string_view)> receive;
  /// Called at least once a second. An exception from either callback ends the exchange, and comes out of `send`.
  std::function<void()> tick;
};

/// Keeps connections open between requests. Follows no redirects.
class HttpClient {
 public:
  /// `timeout_seconds` bounds a silence, not a whole transfer.
  explicit HttpClient(long timeout_seconds);
  ~HttpClient();
  HttpClient(const HttpClient&) = delete;
  HttpClient& operator=(const HttpClient&) = delete;

  HttpResponse send(const HttpRequest& request);

 private:
  void* handle_;
};

}  // namespace bitmill::hub
