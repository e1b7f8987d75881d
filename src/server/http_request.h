// A request as the HTTP layer hands it on.
#pragma once

#include <fmt/core.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "server/api_error.h"

namespace bitmill::server {

/// A body's share of the bytes that all bodies hold together, from its first byte for as long as any of it is kept.
class BodyCharge {
 public:
  using Total = std::shared_ptr<std::atomic<int64_t>>;

  explicit BodyCharge(Total total) : total_(std::move(total)) {}
  ~BodyCharge() { *total_ -= bytes_; }
  BodyCharge(const BodyCharge&) = delete;
  BodyCharge& operator=(const BodyCharge&) = delete;

  /// Throws a 429 beyond the limit. Small ones are taken even then, so that large uploads shut nobody out.
  void hold(int64_t bytes) {
    const int64_t more = bytes - std::exchange(bytes_, bytes);
    const int64_t total = *total_ += more;
    if (total <= kMaxTotal || bytes <= kSmall || more <= 0) return;
    throw ApiError(429,
                   fmt::format("the bodies of all requests together are over the limit of {} MiB; try again shortly",
                               kMaxTotal >> 20));
  }

 private:
  static constexpr int64_t kMaxTotal = 256 << 20;
  static constexpr int64_t kSmall = 64 << 10;

  Total total_;
  int64_t bytes_ = 0;
};

struct HttpRequest {
  std::string method;
  std::string path;                            // without the query
  std::map<std::string, std::string> headers;  // by their names in lower case
  std::string body;
  std::shared_ptr<BodyCharge> charge;
  // The handler's `screen` sets these.
  std::string client;
  std::vector<std::pair<std::string, std::string>> response_headers;

  /// Empty if it is absent.
  [[nodiscard]] std::string header(const std::string& name) const {
    const auto found = headers.find(name);
    return found != headers.end() ? found->second : "";
  }
};

}  // namespace bitmill::server
