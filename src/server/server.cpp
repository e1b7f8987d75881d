// Starts the threads. The calling one loads the models.
#include "server/server.h"

#include <filesystem>
#include <future>
#include <vector>

#include "server/service.h"

namespace bitmill::server {
namespace {

constexpr int kWorkers = 4;

/// A hub name stays whole. A path gives only its last part, which keeps the server's folders private.
std::string name_of(std::string_view model) {
  std::error_code error;
  if (!std::filesystem::exists(model, error)) return std::string(model);
  const std::filesystem::path path = std::filesystem::absolute(model).lexically_normal();
  return (path.has_filename() ? path : path.parent_path()).filename().string();
}

/// Threads that run a queue's tasks for as long as this lives.
class Workers {
 public:
  explicit Workers(TaskQueue& tasks) : closer_(&tasks, [](TaskQueue* queue) { queue->close(); }) {
    for (int i = 0; i < kWorkers; ++i) {
      threads_.push_back(std::async(std::launch::async, [&tasks] {
        while (tasks.run_one()) {
        }
      }));
    }
  }

 private:
  std::vector<std::future<void>> threads_;  // each waits as it is destroyed, which is after the queue is closed
  std::unique_ptr<TaskQueue, void (*)(TaskQueue*)> closer_;
};

}  // namespace

void serve(std::string_view model, const ModelOptions& model_options, const ServerOptions& options) {
  const std::vector<ModelCard> cards{{options.alias.empty() ? name_of(model) : options.alias, std::string(model)}};
  Service* reader = nullptr;
  const auto report = [&](StepReport step) {
    reader->http().post([reader, report = std::move(step)] { reader->deliver(report); });
  };
  // First, since all the rest may hold leases.
  Registry registry(cards, {model_options, {options.parallel, options.cache_tokens}, 0, report, options.log});
  TaskQueue preparation;
  Service service(options, preparation, registry);
  reader = &service;
  HttpServer& http = service.http();
  const Workers workers(preparation);
  options.log("listening on " + http.url());
  if (!http.is_loopback() && options.api_keys.empty())
    options.log("note: there is no API key, and other machines can connect");

  std::future<void> http_thread = std::async(std::launch::async, [&] {
    const std::shared_ptr<void> stop_at_exit(nullptr, [&](void*) { registry.stop(); });
    http.run();
  });
  try {
    http.post([&, first = registry.load(0)] {
      service.open(first->session().slots());
      options.log("ready: " + cards[0].name + " " + first->session().summary());
    });
    registry.run();
  } catch (const std::exception& error) {
    http.post([&service, failure = ApiError(500, error.what())] { service.shut_down(failure); });
    throw;  // the future waits for those responses to go out
  }
  http_thread.get();
}

}  // namespace bitmill::server
