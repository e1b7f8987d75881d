// Takes the requests that need a model from arrival to response.
//
// A worker parses and tokenizes, the model's thread computes, and the HTTP thread, which owns all state here, turns
// tokens into text. Other threads get only a job's `Order`, and post their results back.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <unordered_map>

#include "server/http.h"
#include "server/metrics.h"
#include "server/routes.h"
#include "server/server.h"

namespace bitmill::server {

/// For the HTTP thread.
class Jobs {
 public:
  /// All of these outlive it.
  struct Parts {
    const ServerOptions* options;
    HttpServer* http;
    TaskQueue* workers;
    TaskQueue* compilers;  // of grammars
    Registry* registry;
    Metrics* metrics;
  };
  explicit Jobs(const Parts& parts) : parts_(parts) {}

  /// Throws a 429 if the queue is full.
  void start(ExchangeId id, const Route& route, HttpRequest request);
  void deliver(const StepReport& report);
  /// For a stream.
  void keep_alive(ExchangeId id);
  void abandon(ExchangeId id);
  void fail_all(const ApiError& error);
  /// The queue holds `--max-queue` sequences more than a model has slots.
  void count_slots(int64_t slots) { slots_ = std::max(slots_, slots); }
  [[nodiscard]] int64_t held() const { return held_; }

 private:
  using Clock = std::chrono::steady_clock;

  /// With one thread at a time, but for the flag.
  struct Order {
    ExchangeId id = 0;
    const Route* route = nullptr;
    HttpRequest request;
    Registry::Lease model;
    Work work;
    Vectors vectors;
    std::atomic<bool> abandoned = false;
  };
  using OrderPtr = std::shared_ptr<Order>;

  struct Job {
    OrderPtr order;
    Clock::time_point arrival = Clock::now();
    bool is_back = false;  // no other thread will touch the order again
    bool has_token = false;
    int64_t places = 0;  // in the queue
    int64_t prompt_tokens = 0;
    Generating* generating = nullptr;  // once the engine has it
  };

  // For any thread. They use nothing but `parts_` and the next two members.
  [[nodiscard]] TaskQueue::Task stage(const OrderPtr& order, void (Jobs::*work)(const OrderPtr&));
  void then(const OrderPtr& order, std::function<void(Job&)> next);
  void fail_later(const OrderPtr& order, const ApiError& error);
  size_t choose_model(const JsonField& name, const std::vector<ModelCard>& models);
  void read(const OrderPtr& order);
  void constrain(const OrderPtr& order);
  void dispatch(const OrderPtr& order);
  void embed_some(const OrderPtr& order);
  void write_vectors(const OrderPtr& order);
  void transcribe_some(const OrderPtr& order);
  void write_transcription(const OrderPtr& order);

  void generate(Job& job);
  void respond(Job& job, std::string body, std::string_view type = kJsonType);
  void hold(Job& job, int64_t places);
  void take_token(Job& job, size_t choice, const Drawn& drawn);
  void fail(ExchangeId id, const ApiError& error);
  void end(ExchangeId id, int status);

  const Parts parts_;
  std::atomic<bool> mismatch_logged_ = false;
  ResponseStore responses_;
  std::unordered_map<ExchangeId, Job> jobs_;
  int64_t held_ = 0;
  int64_t slots_ = 1;
};

}  // namespace bitmill::server
