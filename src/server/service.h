// Screens requests and hands them to their routes. Also what a signal does.
#pragma once

#include <string>

#include "server/access.h"
#include "server/jobs.h"

namespace bitmill::server {

/// For the HTTP thread. Until it has a model, it answers 503.
class Service final : public HttpHandler {
 public:
  /// The arguments outlive it.
  Service(const ServerOptions& options, TaskQueue& workers, TaskQueue& compilers, Registry& registry);

  HttpServer& http() { return http_; }
  /// The first model is ready, with this many slots.
  void open(int64_t slots);
  void deliver(const StepReport& report) { jobs_.deliver(report); }
  /// Ends the requests under way with this error, gives it to those that still come, and drains.
  void shut_down(const ApiError& error);

  void screen(HttpRequest& request) override;
  void handle(ExchangeId id, HttpRequest request) override;
  void refuse(ExchangeId id, std::string_view path, const ApiError& error) override;
  void abandoned(ExchangeId id) override { jobs_.abandon(id); }
  void fell_silent(ExchangeId id) override { jobs_.keep_alive(id); }
  void signalled() override;

 private:
  const ServerOptions* options_;
  Registry* registry_;
  Access access_;
  Metrics metrics_;
  HttpServer http_;
  Jobs jobs_;
  bool open_ = false;
  std::optional<ApiError> failure_;
  bool signalled_ = false;
};

}  // namespace bitmill::server
