// A request as the HTTP layer hands it on.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace bitmill::server {

/// A body's share of the bytes that all bodies hold together, from its first byte until a worker has read it.
class BodyCharge {
 public:
  using Total = std::shared_ptr<std::atomic<int64_t>>;

  explicit BodyCharge(Total total) : total_(std::move(total)) {}
  ~BodyCharge() { *total_ -= bytes_; }
  BodyCharge(const BodyCharge&) = delete;
  BodyCharge& operator=(const BodyCharge&) = delete;

  /// Returns the new total.
  int64_t set(int64_t bytes) { return *total_ += bytes - std::exchange(bytes_, bytes); }

 private:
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
