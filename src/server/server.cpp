// Starts the threads, loads the model, and makes the calling thread the model's.
#include "server/server.h"

#include <algorithm>
#include <ctime>
#include <filesystem>
#include <future>
#include <vector>

#include "api/loaded_model.h"
#include "base/error.h"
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

class ReadyModel {
 public:
  ReadyModel(std::string_view model, const ModelOptions& settings, const ServerOptions& options)
      : loaded_(model, settings), served_(describe(settings)) {
    served_.name = options.alias.empty() ? name_of(model) : options.alias;
    loaded_.load(settings);
    if (loaded_.network().pooling) {
      encoder_ = loaded_.make_encoder(settings.context);
      encoder_->embed(std::vector<std::vector<int32_t>>{{0}});  // compiles the first kernels
    } else {
      engine_ = loaded_.make_engine(settings.context, options.parallel, options.cache_tokens);
      engine_->limit_vocabulary(served_.vocab);
      if (settings.on_note) note_context(*engine_, loaded_.network(), settings);
      engine_->warm_up();
    }
    served_.engine = engine_.get();
    served_.encoder = encoder_.get();
    served_.context = engine_ ? engine_->context() : encoder_->context();
  }

  [[nodiscard]] const ServedModel& served() const { return served_; }

  [[nodiscard]] std::string summary() const {
    const std::string batch =
        engine_ ? fmt::format(", {} at once, {} tokens of cache", engine_->slots(), engine_->cache_tokens()) : "";
    return fmt::format("{} on {}, sequences of {} tokens{}", served_.name, loaded_.device().name(), served_.context,
                       batch);
  }

 private:
  /// Before the weights, so that a bad tokenizer or template is reported at once.
  [[nodiscard]] ServedModel describe(const ModelOptions& settings) const {
    const Checkpoint& files = loaded_.checkpoint();
    ServedModel served{.tokenizer = Tokenizer(files),
                       .sampling = recommended_sampling(files).value_or(Sampling{.temperature = 1}),
                       .hidden = loaded_.network().hidden,
                       .created = std::time(nullptr)};
    served.vocab = std::min<int64_t>(served.tokenizer.vocab_size(), loaded_.network().vocab);
    if (!settings.chat_template.empty()) {
      served.chat.emplace(files, settings.chat_template);
    } else if (ChatTemplate::present_in(files)) {
      served.chat.emplace(files);
    }
    return served;
  }

  LoadedModel loaded_;
  ServedModel served_;
  std::unique_ptr<Engine> engine_;
  std::unique_ptr<Encoder> encoder_;
};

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
  std::optional<ReadyModel> ready;  // first, since all the rest refers to it
  TaskQueue preparation;
  ModelThread model_thread;
  Service service(options, preparation, model_thread);
  HttpServer& http = service.http();
  const Workers workers(preparation);
  options.log("listening on " + http.url());
  if (!http.is_loopback() && !options.api_key) options.log("note: there is no API key, and other machines can connect");

  std::future<void> http_thread = std::async(std::launch::async, [&] {
    const std::unique_ptr<ModelThread, void (*)(ModelThread*)> stopper(&model_thread,
                                                                       [](ModelThread* t) { t->stop(); });
    http.run();
  });
  try {
    ready.emplace(model, model_options, options);
    http.post([&, summary = ready->summary()] {
      service.open(ready->served());
      options.log("ready: " + summary);
    });
    model_thread.run(ready->served().engine, [&](StepReport step) {
      http.post([&service, report = std::move(step)] { service.deliver(report); });
    });
  } catch (const std::exception& error) {
    http.post([&service, failure = ApiError(500, error.what())] { service.shut_down(failure); });
    throw;  // the future waits for those responses to go out
  }
  http_thread.get();
}

}  // namespace bitmill::server
