// Who may use the server: API keys, and what keeps web pages away from a server that has none.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/http.h"
#include "server/server.h"

namespace bitmill::server {

class Access {
 public:
  /// The options outlive it.
  explicit Access(const ServerOptions& options);

  /// Throws a 401 or a 403. Otherwise names the request's client, and gives its response any CORS headers.
  void screen(HttpRequest& request, bool needs_key, bool on_loopback) const;

 private:
  [[nodiscard]] bool allows_host(std::string_view header) const;
  [[nodiscard]] std::string client_of(const HttpRequest& request) const;

  const ServerOptions* options_;
  std::vector<std::string> key_digests_;
};

}  // namespace bitmill::server
