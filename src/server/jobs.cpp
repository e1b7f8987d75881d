#include "server/jobs.h"

#include <algorithm>

#include "base/error.h"
#include "server/prompts.h"

namespace bitmill::server {
namespace {

constexpr int kClientLeft = 499;  // nginx's status for it

Ticket ticket_of(ExchangeId id, size_t choice) { return id * kMaxInputs + choice; }

double seconds_since(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

void Jobs::start(ExchangeId id, JobKind kind, std::string_view route, std::string body, const ServedModel& model) {
  require_room(1);
  Job& job = jobs_[id];
  job.route = route;
  hold(job, 1);
  parts_.workers->push(stage(id, job.abandoned, [this, id, kind, &model, left = job.abandoned, text = std::move(body)] {
    if (kind != JobKind::embeddings) return prepare_completion(id, kind == JobKind::chat, text, model);
    continue_embeddings(id, left, std::make_shared<Embeddings>(text, model));
  }));
}

/// Work for another thread, which is skipped if the client has left, and whose errors become the response.
TaskQueue::Task Jobs::stage(ExchangeId id, Flag abandoned, TaskQueue::Task work, bool on_device) {
  return [this, id, on_device, abandoned = std::move(abandoned), work = std::move(work)] {
    try {
      *abandoned ? then(id, {}) : work();
    } catch (const std::exception& cause) {
      const auto* ours = dynamic_cast<const Error*>(&cause);
      if (on_device && ours != nullptr && ours->kind() == ErrorKind::device) throw;
      then(id, [this, id, error = ApiError::current()](Job&) { fail(id, error); });
    }
  };
}

/// Back to the HTTP thread. An abandoned job has kept its place until now, since its data was still in a queue.
void Jobs::then(ExchangeId id, std::function<void(Job&)> next) {
  parts_.http->post([this, id, next = std::move(next)] {
    const auto found = jobs_.find(id);
    if (found == jobs_.end()) return;
    try {
      *found->second.abandoned ? end(id, kClientLeft) : next(found->second);
    } catch (const std::exception&) {
      fail(id, ApiError::current());
    }
  });
}

void Jobs::prepare_completion(ExchangeId id, bool chat, const std::string& body, const ServedModel& model) {
  const int64_t most = std::min(parts_.options->capacity(), kMaxInputs);
  then(id, [this, id, &model, request = read_completion_request(body, chat, model, most)](Job& job) mutable {
    require_room(std::ssize(request.sequences) - job.places);
    hold(job, std::ssize(request.sequences) - job.places);
    job.prompt_tokens = request.output.prompt_tokens;
    job.completion.emplace(model, std::move(request.output), request.sequences.size());
    parts_.model_thread->submit(ticket_of(id, 0), std::move(request.sequences));
    if (job.completion->streams()) parts_.http->begin_events(id);
  });
}

void Jobs::continue_embeddings(ExchangeId id, const Flag& abandoned, const std::shared_ptr<Embeddings>& embeddings) {
  const auto compute = [this, id, abandoned, embeddings] {
    embeddings->compute_some();
    continue_embeddings(id, abandoned, embeddings);
  };
  if (!embeddings->computed()) return parts_.model_thread->post(stage(id, abandoned, compute, /*on_device=*/true));
  parts_.workers->push(stage(id, abandoned, [this, id, embeddings] {
    then(id, [this, id, tokens = embeddings->tokens(), response = embeddings->response()](Job& job) {
      job.prompt_tokens = tokens;
      parts_.http->respond(id, 200, kJsonType, response);
      end(id, 200);
    });
  }));
}

void Jobs::require_room(int64_t places) const {
  if (held_ + places <= parts_.options->capacity()) return;
  throw ApiError(429,
                 fmt::format("the queue is full: the server holds {} of at most {} sequences; try again shortly", held_,
                             parts_.options->capacity()),
                 "", "queue_full");
}

void Jobs::hold(Job& job, int64_t places) {
  job.places += places;
  held_ += places;
}

void Jobs::deliver(const StepReport& report) {
  parts_.metrics->engine = report.stats;
  for (const Drawn& drawn : report.drawn) {
    const ExchangeId id = drawn.request / kMaxInputs;
    try {
      if (const auto job = jobs_.find(id); job != jobs_.end())
        take_token(id, job->second, drawn.request % kMaxInputs, drawn);
    } catch (const std::exception&) {
      fail(id, ApiError::current());
    }
  }
  if (!report.error.empty()) parts_.options->log("a step failed, and so did the requests under way: " + report.error);
  for (const Ticket ticket : report.failed) fail(ticket / kMaxInputs, ApiError(500, report.error));
}

void Jobs::take_token(ExchangeId id, Job& job, size_t choice, const Drawn& drawn) {
  Completion& completion = *job.completion;
  if (completion.finished(choice)) return;  // at a stop string, which the engine has yet to hear of
  if (completion.completion_tokens() == 0) {
    job.first_token = Clock::now();
    parts_.metrics->first_token.add(seconds_since(job.arrival));
  }
  std::string text = completion.push(choice, drawn);
  if (completion.finished(choice)) {
    if (drawn.finish == Finish::not_yet) parts_.model_thread->cancel(ticket_of(id, choice));
    hold(job, -1);
    const auto later_tokens = static_cast<double>(completion.tokens(choice) - 1);
    if (later_tokens > 0) parts_.metrics->per_token.add(seconds_since(job.first_token) / later_tokens);
  }
  const bool last = job.places == 0;
  if (last) text += completion.finish();
  if (completion.streams()) {
    parts_.http->send_events(id, text, last);
  } else if (last) {
    parts_.http->respond(id, 200, kJsonType, text);
  }
  if (last) end(id, 200);
}

void Jobs::abandon(ExchangeId id) {
  const auto found = jobs_.find(id);
  if (found == jobs_.end()) return;
  *found->second.abandoned = true;
  if (found->second.completion) end(id, kClientLeft);
}

void Jobs::fail_all(const ApiError& error) {
  while (!jobs_.empty()) fail(jobs_.begin()->first, error);
}

void Jobs::fail(ExchangeId id, const ApiError& error) {
  const auto found = jobs_.find(id);
  if (found == jobs_.end()) return;
  if (const std::optional<Completion>& completion = found->second.completion; completion && completion->streams()) {
    parts_.http->send_events(id, event(error.json()), /*last=*/true);
  } else {
    parts_.http->respond(id, error.status(), kJsonType, error.json());
  }
  end(id, error.status());
}

void Jobs::end(ExchangeId id, int status) {
  const auto entry = jobs_.extract(id);
  const Job& job = entry.mapped();
  *job.abandoned = true;
  held_ -= job.places;
  for (size_t i = 0; job.completion && i < job.completion->choices(); ++i) {
    if (!job.completion->finished(i)) parts_.model_thread->cancel(ticket_of(id, i));
  }
  ++parts_.metrics->responses[{job.route, status}];
  if (status == 200) parts_.metrics->duration.add(seconds_since(job.arrival));
  if (!parts_.options->log_requests) return;
  parts_.options->log(fmt::format("{} {}: {} prompt tokens, {} new, {:.3f} s", status, job.route, job.prompt_tokens,
                                  job.completion ? job.completion->completion_tokens() : 0,
                                  seconds_since(job.arrival)));
}

}  // namespace bitmill::server
