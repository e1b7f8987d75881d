#include "session/model_thread.h"

#include <utility>

#include "bitmill/error.h"

namespace bitmill {
namespace {

constexpr int kMaxUnreadReports = 16;

}  // namespace

ModelThread::ModelThread(std::unique_ptr<Session> session, Reporter report, std::function<void()> on_broken)
    : session_(std::move(session)), report_(std::move(report)) {
  if (session_->generates()) this->report({}, session_->engine().stats());
  thread_ = std::async(std::launch::async, [this, on_broken = std::move(on_broken)] {
    try {
      run();
    } catch (...) {
      on_broken();
      throw;
    }
  });
}

void ModelThread::submit(Ticket first, std::vector<Request> requests) {
  post([this, first, requests = std::move(requests)]() mutable {
    for (Request& request : requests) {
      const RequestId id = session_->engine().submit(std::move(request));
      requests_[first] = id;
      tickets_[id] = first++;
    }
    changed_ = true;
  });
}

void ModelThread::cancel(Ticket ticket) {
  post([this, ticket] {
    const auto found = requests_.extract(ticket);
    if (!found) return;  // it has finished meanwhile
    session_->engine().cancel(found.mapped());
    tickets_.erase(found.mapped());
    changed_ = true;
  });
}

void ModelThread::join() {
  tasks_->close();
  if (thread_.valid()) thread_.get();
}

void ModelThread::run() {
  Engine* engine = session_->generates() ? &session_->engine() : nullptr;
  while (tasks_->run_waiting()) {
    // A step may be long, and the metrics should not wait for it.
    if (engine != nullptr && std::exchange(changed_, false)) report({}, engine->stats());
    if (engine != nullptr && engine->busy() && unread_ < kMaxUnreadReports) {
      StepReport result = step();
      report(std::move(result), engine->stats());
    } else if (!tasks_->run_one()) {
      break;
    }
  }
  EngineStats last = reported_;  // the counts stay, and what the engine holds goes with it
  last.waiting = last.running = last.pages = last.pages_free = last.pages_in_use = last.pages_cached = 0;
  report({}, last);
}

StepReport ModelThread::step() {
  StepReport result;
  try {
    for (const Drawn& drawn : session_->engine().step()) {
      const Ticket ticket = tickets_.at(drawn.request);
      result.drawn.emplace_back(drawn).request = ticket;
      if (drawn.finish == Finish::not_yet) continue;
      tickets_.erase(drawn.request);
      requests_.erase(ticket);
    }
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::device) throw;
    for (const auto& [ticket, id] : std::exchange(requests_, {})) result.failed.push_back(ticket);
    tickets_.clear();
    result.error = error.what();
  }
  return result;
}

void ModelThread::report(StepReport step, const EngineStats& stats) {
  step.before = std::exchange(reported_, stats);
  step.stats = stats;
  step.receipt = {nullptr, [this, tasks = tasks_](void*) { tasks->push([this] { --unread_; }); }};
  ++unread_;
  report_(std::move(step));
}

}  // namespace bitmill
