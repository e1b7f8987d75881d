#include "server/service.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>

#include "base/digest.h"
#include "base/printable.h"
#include "base/strings.h"
#include "server/json_text.h"

namespace bitmill::server {
namespace {

constexpr int64_t kSpareConnections = 4096;  // beside one for each place in the queue
constexpr std::string_view kModelPrefix = "/v1/models/";

struct Route {
  std::string_view path;
  std::optional<JobKind> job;  // with one it takes POST, and without GET
};

constexpr std::array kRoutes{
    Route{"/v1/chat/completions", JobKind::chat},
    Route{"/v1/completions", JobKind::completion},
    Route{"/v1/embeddings", JobKind::embeddings},
    Route{"/v1/models"},
    Route{"/health"},
    Route{"/metrics"},
};

const Route* find_route(std::string_view path) {
  const auto found = std::ranges::find(kRoutes, path.starts_with(kModelPrefix) ? "/v1/models" : path, &Route::path);
  return found != kRoutes.end() ? &*found : nullptr;
}

std::string digest_of(std::string_view key) {
  Digest digest(Digest::Kind::sha256);
  digest.update(key);
  return digest.hex();
}

/// Digests have one length, and all of it is compared, so the time tells nothing of the key.
bool same_digest(std::string_view a, std::string_view b) {
  volatile int difference = 0;
  for (size_t i = 0; i < a.size(); ++i) difference = difference | (a[i] ^ b[i]);
  return difference == 0;
}

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    uint8_t byte = 0;
    const char* digits = text.data() + i + 1;
    const bool escaped =
        text[i] == '%' && i + 2 < text.size() && std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    decoded += escaped ? static_cast<char>(byte) : text[i];
    i += escaped ? 2 : 0;
  }
  return decoded;
}

std::string model_json(const ServedModel& model) {
  return fmt::format(R"({{"id":{},"object":"model","created":{},"owned_by":"bitmill","max_model_len":{}}})",
                     json_string(model.name), model.created, model.context);
}

}  // namespace

Service::Service(const ServerOptions& options, TaskQueue& workers, ModelThread& model_thread)
    : options_(&options),
      key_digest_(options.api_key ? digest_of(*options.api_key) : ""),
      http_({options.host, options.port, options.max_body_mib << 20, options.capacity() + kSpareConnections,
             std::chrono::seconds(options.idle_seconds)},
            *this),
      jobs_({&options, &http_, &workers, &model_thread, &metrics_}) {}

void Service::screen(const HttpRequest& request) {
  if (key_digest_.empty() || request.path == "/health") return;
  constexpr std::string_view kScheme = "bearer ";
  const std::string_view header = request.authorization;
  if (lowercase(header.substr(0, kScheme.size())) != kScheme ||
      !same_digest(key_digest_, digest_of(trimmed(header.substr(kScheme.size()))))) {
    throw ApiError(401, "the API key is wrong or missing; send `Authorization: Bearer KEY`", "", "invalid_api_key");
  }
}

void Service::handle(ExchangeId id, HttpRequest request) {
  try {
    const Route* route = find_route(request.path);
    if (route == nullptr) throw ApiError(404, fmt::format("there is no route {}", printable(request.path)));
    if (route->job ? request.method != "POST" : request.method != "GET" && request.method != "HEAD") {
      throw ApiError(405, fmt::format("{} takes {}", route->path, route->job ? "POST" : "GET"));
    }
    if (route->job) return jobs_.start(id, *route->job, route->path, std::move(request.body), model());
    const bool is_metrics = route->path == "/metrics";
    http_.respond(id, 200, is_metrics ? "text/plain; version=0.0.4; charset=utf-8" : kJsonType, get(request.path));
    ++metrics_.responses[{route->path, 200}];
  } catch (const ApiError& error) {
    refuse(id, request.path, error);
  }
}

std::string Service::get(const std::string& path) {
  if (path == "/metrics") {
    metrics_.connections = http_.connections();
    metrics_.held = jobs_.held();
    return metrics_.text();
  }
  const ServedModel& served = model();
  if (path == "/health") return R"({"status":"ok"})";
  if (path == "/v1/models") return fmt::format(R"({{"object":"list","data":[{}]}})", model_json(served));
  if (percent_decoded(path.substr(kModelPrefix.size())) == served.name) return model_json(served);
  throw ApiError(404, fmt::format("the only model here is {}", served.name), "model", "model_not_found");
}

void Service::refuse(ExchangeId id, std::string_view path, const ApiError& error) {
  // Neither the path nor the message is logged: both may hold the client's text.
  const Route* route = find_route(path);
  const std::string_view name = route != nullptr ? route->path : "other";
  http_.respond(id, error.status(), kJsonType, error.json());
  ++metrics_.responses[{name, error.status()}];
  if (options_->log_requests) options_->log(fmt::format("{} {}", error.status(), name));
}

const ServedModel& Service::model() const {
  if (failure_) throw ApiError(*failure_);
  if (model_ == nullptr) throw ApiError(503, "the model is loading");
  return *model_;
}

void Service::shut_down(const ApiError& error) {
  failure_ = error;
  jobs_.fail_all(error);
  http_.drain();
}

void Service::signalled() {
  // Loading cannot be interrupted, and leaves nothing to finish: a download resumes.
  if (model_ == nullptr && !failure_) std::_Exit(0);
  if (std::exchange(signalled_, true)) return shut_down(ApiError(503, "the server was told to stop at once"));
  http_.drain();
  options_->log("stopping once the requests under way have their answers; a second signal ends them");
}

}  // namespace bitmill::server
