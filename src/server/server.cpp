// Starts the threads. The calling one loads the models.
#include "server/server.h"

#include <algorithm>
#include <future>
#include <vector>

#include "base/error.h"
#include "io/paths.h"
#include "server/service.h"

namespace bitmill::server {
namespace {

constexpr int kWorkers = 4;
constexpr int kCompilers = 8;

std::vector<ModelCard> cards_of(const std::vector<std::string>& models, const std::string& alias) {
  std::vector<ModelCard> cards;
  for (const std::string& model : models) {
    const std::string name = alias.empty() ? public_name(model) : alias;
    if (std::ranges::count(cards, name, &ModelCard::name) > 0) {
      fail(ErrorKind::invalid_argument, "two models have the name {}; rename one, or link to it under another", name);
    }
    cards.push_back({name, model});
  }
  return cards;
}

/// Threads that run a queue's tasks for as long as this lives.
class Workers {
 public:
  Workers(TaskQueue& tasks, int count) : closer_(&tasks, [](TaskQueue* queue) { queue->close(); }) {
    for (int i = 0; i < count; ++i) {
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

void serve(const std::vector<std::string>& models, const ModelOptions& model_options, const ServerOptions& options) {
  std::vector<ModelCard> cards = cards_of(models, options.alias);
  for (const NamedAdapter& adapter : name_adapters(model_options.lora)) {
    if (cards[0].answers_to(adapter.name) || cards[0].name == adapter.name + ":latest") {
      fail(ErrorKind::invalid_argument, "the model and an adapter are both named {}; use --lora NAME=PATH",
           adapter.name);
    }
    cards[0].adapters.push_back(adapter.name);
  }
  Service* reader = nullptr;
  const auto report = [&](StepReport step) {
    reader->http().post([reader, report = std::move(step)] { reader->deliver(report); });
  };
  // First, since all the rest may hold leases.
  Registry registry(cards,
                    {model_options, {options.parallel, options.cache_tokens}, options.max_loaded, report, options.log});
  TaskQueue preparation;
  TaskQueue compilation;
  Service service(options, preparation, compilation, registry);
  reader = &service;
  HttpServer& http = service.http();
  const Workers workers(preparation, kWorkers);
  const Workers compilers(compilation, kCompilers);
  options.log("listening on " + http.url());
  if (!http.is_loopback() && options.api_keys.empty())
    options.log("note: there is no API key, and other machines can connect");

  std::future<void> http_thread = std::async(std::launch::async, [&] {
    const std::shared_ptr<void> stop_at_exit(nullptr, [&](void*) { registry.stop(); });
    http.run();
  });
  try {
    for (size_t i = 1; i < cards.size(); ++i) registry.check(i);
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
