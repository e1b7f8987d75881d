// Takes the requests that need the model from arrival to response.
//
// A worker parses and tokenizes, the model's thread computes, and the HTTP thread, which owns all state here, turns
// tokens into text. Other threads get only a job's id and its data, and post their results back.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>

#include "server/completion.h"
#include "server/embeddings.h"
#include "server/http.h"
#include "server/metrics.h"
#include "server/model_thread.h"
#include "server/server.h"

namespace bitmill::server {

enum class JobKind { chat, completion, embeddings };

/// For the HTTP thread.
class Jobs {
 public:
  /// All of these outlive it.
  struct Parts {
    const ServerOptions* options;
    HttpServer* http;
    TaskQueue* workers;
    ModelThread* model_thread;
    Metrics* metrics;
  };
  explicit Jobs(const Parts& parts) : parts_(parts) {}

  /// `route` is a literal. Throws a 429 if the queue is full.
  void start(ExchangeId id, JobKind kind, std::string_view route, std::string body, const ServedModel& model);
  void deliver(const StepReport& report);
  void abandon(ExchangeId id);
  void fail_all(const ApiError& error);
  [[nodiscard]] int64_t held() const { return held_; }

 private:
  using Clock = std::chrono::steady_clock;
  using Flag = std::shared_ptr<std::atomic<bool>>;

  struct Job {
    std::string_view route;
    Clock::time_point arrival = Clock::now();
    Clock::time_point first_token;
    int64_t places = 0;  // in the queue
    int64_t prompt_tokens = 0;
    Flag abandoned = std::make_shared<std::atomic<bool>>(false);
    std::optional<Completion> completion;  // once the engine has it
  };

  // For any thread. They use nothing but `parts_`.
  [[nodiscard]] TaskQueue::Task stage(ExchangeId id, Flag abandoned, TaskQueue::Task work, bool on_device = false);
  void then(ExchangeId id, std::function<void(Job&)> next);
  void prepare_completion(ExchangeId id, bool chat, const std::string& body, const ServedModel& model);
  void continue_embeddings(ExchangeId id, const Flag& abandoned, const std::shared_ptr<Embeddings>& embeddings);

  void require_room(int64_t places) const;
  void hold(Job& job, int64_t places);
  void take_token(ExchangeId id, Job& job, size_t choice, const Drawn& drawn);
  void fail(ExchangeId id, const ApiError& error);
  void end(ExchangeId id, int status);

  const Parts parts_;
  std::unordered_map<ExchangeId, Job> jobs_;
  int64_t held_ = 0;
};

constexpr std::string_view kJsonType = "application/json";

}  // namespace bitmill::server
