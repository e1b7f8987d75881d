#include "server/model_thread.h"

#include "bitmill/error.h"

namespace bitmill::server {

void ModelThread::submit(Ticket first, std::vector<Request> requests) {
  tasks_.push([this, first, requests = std::move(requests)]() mutable {
    for (Request& request : requests) {
      const RequestId id = engine_->submit(std::move(request));
      requests_[first] = id;
      tickets_[id] = first++;
    }
    changed_ = true;
  });
}

void ModelThread::cancel(Ticket ticket) {
  tasks_.push([this, ticket] {
    const auto found = requests_.extract(ticket);
    if (!found) return;  // it has finished meanwhile
    engine_->cancel(found.mapped());
    tickets_.erase(found.mapped());
    changed_ = true;
  });
}

void ModelThread::run(Engine* engine, const Reporter& report) {
  engine_ = engine;
  while (tasks_.run_waiting()) {
    // A step may be long, and the metrics should not wait for it.
    if (engine != nullptr && std::exchange(changed_, false)) report({.stats = engine->stats()});
    if (engine != nullptr && engine->busy()) {
      report(step());
    } else if (!tasks_.run_one()) {
      return;
    }
  }
}

StepReport ModelThread::step() {
  StepReport result;
  try {
    for (const Drawn& drawn : engine_->step()) {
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
  result.stats = engine_->stats();
  return result;
}

}  // namespace bitmill::server
