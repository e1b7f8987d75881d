// A session with a thread of its own, the only one that touches its device. Between steps that thread only takes
// orders and hands tokens over.
#pragma once

#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "session/session.h"
#include "session/task_queue.h"

namespace bitmill {

/// The caller's own name for a sequence.
using Ticket = uint64_t;

struct StepReport {
  std::vector<Drawn> drawn;    // `request` is the ticket
  std::vector<Ticket> failed;  // ended by `error`
  std::string error;
  EngineStats before;  // as of the last report
  EngineStats stats;
  /// The thread pauses while too many of these are alive, so that it cannot bury a slower reader.
  std::shared_ptr<void> receipt;
};

/// For any thread.
class ModelThread {
 public:
  using Reporter = std::function<void(StepReport)>;

  /// The first report is made before this returns, so that no one sees a loaded model without its cache; later ones
  /// come from the new thread. A failed step ends only the sequences under way, unless the device is at fault: a GPU
  /// stays broken for the life of the process. The thread then calls `on_broken` and ends.
  ModelThread(std::unique_ptr<Session> session, Reporter report, std::function<void()> on_broken);
  ~ModelThread() { tasks_->close(); }
  ModelThread(const ModelThread&) = delete;
  ModelThread& operator=(const ModelThread&) = delete;

  [[nodiscard]] const Session& session() const { return *session_; }
  /// The session has prepared the requests. Their tickets count up from `first`.
  void submit(Ticket first, std::vector<Request> requests);
  void cancel(Ticket ticket);
  /// For an encoder's work. What the task throws counts as a broken device.
  void post(TaskQueue::Task task) { tasks_->push(std::move(task)); }
  /// Ends the thread, once, and throws what broke it.
  void join();

 private:
  void run();
  StepReport step();
  void report(StepReport step, const EngineStats& stats);

  std::unique_ptr<Session> session_;
  Reporter report_;
  std::shared_ptr<TaskQueue> tasks_ = std::make_shared<TaskQueue>();  // receipts may outlive this object
  std::unordered_map<Ticket, RequestId> requests_;
  std::unordered_map<RequestId, Ticket> tickets_;
  EngineStats reported_;
  bool changed_ = false;  // since the last report
  int unread_ = 0;        // reports
  std::future<void> thread_;
};

}  // namespace bitmill
