// The routes, the API key, and what a signal does.
#pragma once

#include <string>

#include "server/jobs.h"

namespace bitmill::server {

/// For the HTTP thread. Until it has a model, it answers 503.
class Service final : public HttpHandler {
 public:
  /// The arguments outlive it.
  Service(const ServerOptions& options, TaskQueue& workers, ModelThread& model_thread);

  HttpServer& http() { return http_; }
  void open(const ServedModel& model) { model_ = &model; }
  void deliver(const StepReport& report) { jobs_.deliver(report); }
  /// Ends the requests under way with this error, gives it to those that still come, and drains.
  void shut_down(const ApiError& error);

  void screen(const HttpRequest& request) override;
  void handle(ExchangeId id, HttpRequest request) override;
  void refuse(ExchangeId id, std::string_view path, const ApiError& error) override;
  void abandoned(ExchangeId id) override { jobs_.abandon(id); }
  void signalled() override;

 private:
  [[nodiscard]] const ServedModel& model() const;
  std::string get(const std::string& path);

  const ServerOptions* options_;
  std::string key_digest_;
  Metrics metrics_;
  HttpServer http_;
  Jobs jobs_;
  const ServedModel* model_ = nullptr;
  std::optional<ApiError> failure_;
  bool signalled_ = false;
};

}  // namespace bitmill::server
