#include "server/service.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>

#include "base/percent.h"
#include "base/printable.h"
#include "server/page.h"

namespace bitmill::server {
namespace {

constexpr int64_t kSpareConnections = kMaxParallel + 4096;  // beside one for each place in the queue

}  // namespace

Service::Service(const ServerOptions& options, TaskQueue& workers, TaskQueue& compilers, Registry& registry)
    : options_(&options),
      registry_(&registry),
      access_(options),
      http_({options.host, options.port, options.max_body_mib << 20, options.max_queue + kSpareConnections,
             std::chrono::seconds(options.idle_seconds)},
            *this),
      jobs_({&options, &http_, &workers, &compilers, &registry, &metrics_}) {}

void Service::screen(HttpRequest& request) {
  const bool is_page = find_page_file(request.path) != nullptr;  // which asks for the key by itself
  access_.screen(request, /*needs_key=*/!is_page && request.path != "/health", http_.is_loopback());
  if (is_page) request.response_headers.emplace_back("Content-Security-Policy", kPagePolicy);
}

void Service::open(int64_t slots) {
  jobs_.count_slots(slots);
  open_ = true;
}

void Service::handle(ExchangeId id, HttpRequest request) {
  if (const PageFile* file = find_page_file(request.path))
    return http_.respond(id, 200, file->type, std::string(file->text));
  const Route& route = find_route(request.path);
  if (route.path == Route::kUnknown) {
    return refuse(id, request.path, {404, fmt::format("there is no route {}", printable(request.path))});
  }
  try {
    if (request.method == "OPTIONS") return http_.respond(id, 200, "text/plain", {});
    if (route.takes_post() ? request.method != "POST" : request.method != "GET" && request.method != "HEAD") {
      throw ApiError(405, fmt::format("{} takes {}", route.path, route.takes_post() ? "POST" : "GET"));
    }
    if (route.path == "/metrics") {
      metrics_.connections = http_.connections();
      metrics_.body_bytes = http_.body_bytes();
      metrics_.held = jobs_.held();
      http_.respond(id, 200, "text/plain; version=0.0.4; charset=utf-8", metrics_.text());
    } else {
      if (failure_) throw ApiError(*failure_);
      if (!open_) throw ApiError(503, "the model is loading");
      if (route.takes_post()) return jobs_.start(id, route, std::move(request));
      const std::string name = percent_decoded(request.path.substr(route.path.size() - 1));
      http_.respond(id, 200, kJsonType,
                    route.list != nullptr ? route.list(with_adapters(registry_->cards()), name) : R"({"status":"ok"})");
    }
    ++metrics_.responses[{route.path, 200}];
  } catch (const ApiError& error) {
    refuse(id, route.path, error);
  }
}

void Service::refuse(ExchangeId id, std::string_view path, const ApiError& error) {
  // Neither the path nor the message is logged: both may hold the client's text.
  const Route& route = find_route(path);
  http_.respond(id, error.status, kJsonType, route.write_error(error));
  ++metrics_.responses[{route.path, error.status}];
  if (options_->log_requests) options_->log(fmt::format("{} {}", error.status, route.path));
}

void Service::shut_down(const ApiError& error) {
  failure_ = error;
  jobs_.fail_all(error);
  http_.drain();
}

void Service::signalled() {
  // Loading cannot be interrupted, and leaves nothing to finish: a download resumes.
  if (!open_ && !failure_) std::_Exit(0);
  if (std::exchange(signalled_, true)) return shut_down(ApiError(503, "the server was told to stop at once"));
  http_.drain();
  options_->log("stopping once the requests under way have their answers; a second signal ends them");
}

}  // namespace bitmill::server
