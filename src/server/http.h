// HTTP/1.1 on one thread, which never waits for a client. Only http.cpp sees Boost.Beast, which is slow to compile.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "server/api_error.h"
#include "server/http_request.h"
#include "server/pieces.h"

namespace bitmill::server {

/// One request and its response. Never used twice.
using ExchangeId = uint64_t;

struct HttpOptions {
  std::string host;
  int port = 0;
  int64_t max_body_bytes = 0;
  int64_t max_connections = 0;  // as far as the system allows; beyond it, the longest idle one is closed
  /// For the next request to begin, for it to arrive whole, and for the client to take more of a response.
  std::chrono::seconds idle_timeout{};
};

/// Called on the thread that runs the server, and never from within a call to it.
class HttpHandler {
 public:
  virtual ~HttpHandler() = default;
  /// Sees a request before its body is read, and may throw an ApiError.
  virtual void screen(HttpRequest& request) = 0;
  /// Both must lead to a response, at once or later. What is refused may have no path.
  virtual void handle(ExchangeId id, HttpRequest request) = 0;
  virtual void refuse(ExchangeId id, std::string_view path, const ApiError& error) = 0;
  /// The client has gone before the response was complete.
  virtual void abandoned(ExchangeId id) = 0;
  /// A stream has been silent for 15 s, or for the idle timeout if that is shorter. Proxies and clients soon give up.
  virtual void fell_silent(ExchangeId id) = 0;
  /// SIGTERM or SIGINT.
  virtual void signalled() = 0;
};

/// Only `post` is for other threads than the one that runs it.
class HttpServer {
 public:
  /// Listens from now on. Throws `network` if it cannot.
  HttpServer(const HttpOptions& options, HttpHandler& handler);
  ~HttpServer();
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;

  [[nodiscard]] std::string url() const;
  [[nodiscard]] bool is_loopback() const;
  [[nodiscard]] int64_t connections() const;
  [[nodiscard]] int64_t body_bytes() const;

  void run();
  void post(std::function<void()> task);
  /// Takes no more connections, and makes `run` return once those under way have had their responses. A
  /// second call gives slow readers only a few more seconds.
  void drain();

  // These do nothing if the client has gone.
  void respond(ExchangeId id, int status, std::string_view content_type, Pieces body);
  void begin_stream(ExchangeId id, std::string_view content_type);
  void send_stream(ExchangeId id, std::string_view events, bool last = false);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace bitmill::server
