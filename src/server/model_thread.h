// The one thread that touches the device. Between steps it only takes orders and hands tokens over.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "engine/engine.h"
#include "server/task_queue.h"

namespace bitmill::server {

/// The caller's own name for a sequence.
using Ticket = uint64_t;

struct StepReport {
  std::vector<Drawn> drawn;    // `request` is the ticket
  std::vector<Ticket> failed;  // ended by `error`
  std::string error;
  EngineStats stats;
};

/// All but `run` are for any thread.
class ModelThread {
 public:
  using Reporter = std::function<void(StepReport)>;

  /// The engine has checked the requests. Their tickets count up from `first`.
  void submit(Ticket first, std::vector<Request> requests);
  void cancel(Ticket ticket);
  /// For an encoder's work. What the task throws ends `run`.
  void post(TaskQueue::Task task) { tasks_.push(std::move(task)); }
  void stop() { tasks_.close(); }

  /// Works until `stop`. A failed step ends the sequences under way, and is thrown only if the device is at fault: a
  /// GPU stays broken for the life of the process. An encoder has no engine.
  void run(Engine* engine, const Reporter& report);

 private:
  StepReport step();

  TaskQueue tasks_;
  Engine* engine_ = nullptr;
  std::unordered_map<Ticket, RequestId> requests_;
  std::unordered_map<RequestId, Ticket> tickets_;
  bool changed_ = true;  // since the last report
};

}  // namespace bitmill::server
