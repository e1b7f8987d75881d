#include "server/jobs.h"

#include <algorithm>

#include "base/error.h"
#include "base/printable.h"
#include "server/dialects/openai.h"
#include "session/speech/transcriber.h"

namespace bitmill::server {
namespace {

constexpr int kClientLeft = 499;  // nginx's status for it
constexpr int64_t kTokensEmbeddedAtOnce = 4096;

Ticket ticket_of(ExchangeId id, size_t choice) { return id * kMaxInputs + choice; }

constexpr auto bytes_held_by = [](const auto& work) -> int64_t {
  if constexpr (requires { work.held_bytes; }) return work.held_bytes;
  return 0;
};

double seconds_since(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

void Jobs::start(ExchangeId id, const Route& route, HttpRequest request) {
  Job job{std::make_shared<Order>()};
  hold(job, 1);
  job.order->id = id;
  job.order->route = &route;
  job.order->request = std::move(request);
  parts_.workers->push(stage(job.order, &Jobs::read));
  jobs_.emplace(id, std::move(job));
}

/// Work for another thread, which is skipped if the client has left, and whose errors become the response.
TaskQueue::Task Jobs::stage(const OrderPtr& order, void (Jobs::*work)(const OrderPtr&)) {
  return [this, order, work] {
    try {
      order->abandoned ? then(order, {}) : (this->*work)(order);
    } catch (const std::exception& cause) {
      const auto* ours = dynamic_cast<const Error*>(&cause);
      const bool on_device = work == &Jobs::embed_some || work == &Jobs::transcribe_some;
      if (on_device && ours != nullptr && ours->kind() == ErrorKind::device) throw;
      fail_later(order, ApiError::current());
    }
  };
}

/// Back to the HTTP thread. An abandoned job has kept its place until now, since its data was still in a queue.
void Jobs::then(const OrderPtr& order, std::function<void(Job&)> next) {
  parts_.http->post([this, id = order->id, next = std::move(next)] {
    const auto found = jobs_.find(id);
    if (found == jobs_.end()) return;
    found->second.is_back = true;
    try {
      found->second.order->abandoned ? end(id, kClientLeft) : next(found->second);
    } catch (const std::exception&) {
      fail(id, ApiError::current());
    }
  });
}

void Jobs::fail_later(const OrderPtr& order, const ApiError& error) {
  then(order, [this, error](Job& job) { fail(job.order->id, error); });
}

/// Many clients have a name built in, so a lone model without adapters answers to any.
size_t Jobs::choose_model(const JsonField& name, const std::vector<ModelCard>& models) {
  if (name.is_empty()) return 0;
  if (models.size() > 1) return find_model(models, name.text());
  if (name.is_text() && !models[0].answers_to(name.text()) && !mismatch_logged_.exchange(true)) {
    parts_.options->log(fmt::format("note: a request asks for the model '{}'; {} answers it, and any other name",
                                    printable(name.text(), 80), models[0].name));
  }
  return 0;
}

void Jobs::read(const OrderPtr& order) {
  const HttpRequest& request = order->request;
  Upload upload{.hold_more = [&](int64_t bytes) { request.charge->hold(std::ssize(request.body) + bytes); }};
  const bool is_form = order->route->takes_form;
  const std::string fields = is_form ? openai::form_as_json(request.header("content-type"), request.body, upload) : "";
  RequestBody body(is_form ? fields : request.body);
  const std::vector<ModelCard> models = with_adapters(parts_.registry->cards());
  const size_t model = choose_model(body[order->route->list != nullptr && !body["model"] ? "name" : "model"], models);
  if (order->route->list != nullptr) {
    return then(order, [this, json = order->route->list(models, models[model].name)](Job& job) { respond(job, json); });
  }
  const size_t base = models[model].adapters.empty() ? model : 0;  // only a lone model has adapters
  if (!order->model) order->model = parts_.registry->try_lease(base);
  if (!order->model) {  // the body is parsed again afterwards: as text it takes far less memory
    return parts_.registry->lease(base, [this, order](Registry::Lease lease, const std::string& error) {
      order->model = std::move(lease);
      order->model ? parts_.workers->push(stage(order, &Jobs::read)) : fail_later(order, {500, error});
    });
  }
  const Session& session = order->model->session();
  const int64_t most = std::min(session.slots() + parts_.options->max_queue, kMaxInputs);
  order->work =
      order->route->read(body, {session, models[model].name, order->request.client, most, responses_, upload});
  std::string().swap(order->request.body);
  const auto* generating = std::get_if<Generating>(&order->work);
  generating != nullptr && generating->choices.grammar ? parts_.compilers->push(stage(order, &Jobs::constrain))
                                                       : dispatch(order);
}

/// On threads of their own, so that no number of large schemas holds up a request that has none. The body still counts
/// as held, for the sake of its schema.
void Jobs::constrain(const OrderPtr& order) {
  std::get<Generating>(order->work).choices.constrain();
  dispatch(order);
}

void Jobs::dispatch(const OrderPtr& order) {
  order->request.charge->hold(std::visit(bytes_held_by, order->work));
  if (std::holds_alternative<Embedding>(order->work)) return order->model->post(stage(order, &Jobs::embed_some));
  if (std::holds_alternative<Transcribing>(order->work))
    return order->model->post(stage(order, &Jobs::transcribe_some));
  then(order, [this](Job& job) {
    auto* json = std::get_if<std::string>(&job.order->work);
    json != nullptr ? respond(job, std::move(*json)) : generate(job);
  });
}

/// On the model's thread. Only a few inputs, so that a large request takes turns with the others.
void Jobs::embed_some(const OrderPtr& order) {
  const auto& work = std::get<Embedding>(order->work);
  const auto rest = std::span(work.inputs).subspan(order->vectors.size());
  size_t count = 0;
  for (int64_t tokens = 0; count < rest.size() && tokens < kTokensEmbeddedAtOnce; ++count) {
    tokens += std::ssize(rest[count].tokens);
  }
  std::ranges::move(order->model->session().encoder().embed(rest.first(count), work.dimensions),
                    std::back_inserter(order->vectors));
  count < rest.size() ? order->model->post(stage(order, &Jobs::embed_some))
                      : parts_.workers->push(stage(order, &Jobs::write_vectors));
}

void Jobs::write_vectors(const OrderPtr& order) {
  const auto& work = std::get<Embedding>(order->work);
  then(order, [this, tokens = work.tokens, json = work.respond(order->vectors)](Job& job) mutable {
    job.prompt_tokens = tokens;
    respond(job, std::move(json));
  });
}

/// On the model's thread. One step, which serves every sound that is under way.
void Jobs::transcribe_some(const OrderPtr& order) {
  const bool done = order->model->session().transcriber().advance(std::get<Transcribing>(order->work).job);
  done ? parts_.workers->push(stage(order, &Jobs::write_transcription))
       : order->model->post(stage(order, &Jobs::transcribe_some));
}

void Jobs::write_transcription(const OrderPtr& order) {
  const auto& work = std::get<Transcribing>(order->work);
  then(order, [this, type = work.content_type, text = work.respond(work.job->hearing.result())](Job& job) mutable {
    respond(job, std::move(text), type);
  });
}

void Jobs::generate(Job& job) {
  auto& work = std::get<Generating>(job.order->work);
  count_slots(job.order->model->session().slots());
  hold(job, std::ssize(work.choices.requests) - job.places);
  job.prompt_tokens = work.prompt_tokens;
  job.generating = &work;
  job.order->model->submit(ticket_of(job.order->id, 0), std::move(work.choices.requests));
  if (work.stream) parts_.http->begin_stream(job.order->id, work.writer->stream_type());
}

void Jobs::respond(Job& job, std::string body, std::string_view type) {
  parts_.http->respond(job.order->id, 200, type, std::move(body));
  end(job.order->id, 200);
}

void Jobs::hold(Job& job, int64_t places) {
  if (const int64_t capacity = slots_ + parts_.options->max_queue; held_ + places > capacity) {
    throw ApiError(429,
                   fmt::format("the queue is full: the server holds {} of at most {} sequences; try again shortly",
                               held_, capacity),
                   "", "queue_full");
  }
  job.places += places;
  held_ += places;
}

void Jobs::deliver(const StepReport& report) {
  parts_.metrics->update(report.before, report.stats);
  for (const Drawn& drawn : report.drawn) {
    const ExchangeId id = drawn.request / kMaxInputs;
    try {
      if (const auto job = jobs_.find(id); job != jobs_.end())
        take_token(job->second, drawn.request % kMaxInputs, drawn);
    } catch (const std::exception&) {
      fail(id, ApiError::current());
    }
  }
  if (!report.error.empty()) parts_.options->log("a step failed, and so did the requests under way: " + report.error);
  for (const Ticket ticket : report.failed) fail(ticket / kMaxInputs, ApiError(500, report.error));
}

void Jobs::take_token(Job& job, size_t choice, const Drawn& drawn) {
  const ExchangeId id = job.order->id;
  auto& [choices, stream, writer, prompt_tokens, held_bytes, tokens_left] = *job.generating;
  Answer& answer = choices.answers[choice];
  if (answer.stop()) return;  // at a stop string, which the engine has yet to hear of
  if (!std::exchange(job.has_token, true)) parts_.metrics->first_token.add(seconds_since(job.arrival));
  if (tokens_left && --*tokens_left < 0) refuse_held_logprobs();
  answer.push(drawn);
  if (answer.stop()) {
    if (drawn.finish == Finish::not_yet) job.order->model->cancel(ticket_of(id, choice));
    hold(job, -1);
    const auto later_tokens = static_cast<double>(answer.usage().generated_tokens - 1);
    if (later_tokens > 0) parts_.metrics->per_token.add(answer.usage().decode_seconds / later_tokens);
  }
  const bool last = job.places == 0;
  if (stream) {
    std::string events = writer->update(choices.answers, choice);
    if (last) events += writer->end(choices.answers);
    parts_.http->send_stream(id, events, last);
  } else {
    writer->collect(choices.answers, choice);
    if (last) parts_.http->respond(id, 200, kJsonType, writer->whole(choices.answers));
  }
  if (last) end(id, 200);
}

void Jobs::keep_alive(ExchangeId id) { parts_.http->send_stream(id, jobs_.at(id).generating->writer->heartbeat()); }

void Jobs::abandon(ExchangeId id) {
  const auto found = jobs_.find(id);
  if (found == jobs_.end()) return;
  found->second.order->abandoned = true;
  if (found->second.generating != nullptr) end(id, kClientLeft);
}

void Jobs::fail_all(const ApiError& error) {
  while (!jobs_.empty()) fail(jobs_.begin()->first, error);
}

void Jobs::fail(ExchangeId id, const ApiError& error) {
  const auto found = jobs_.find(id);
  if (found == jobs_.end()) return;
  if (const Generating* work = found->second.generating; work != nullptr && work->stream) {
    parts_.http->send_stream(id, work->writer->failure(error), /*last=*/true);
  } else {
    parts_.http->respond(id, error.status, kJsonType, found->second.order->route->write_error(error));
  }
  end(id, error.status);
}

void Jobs::end(ExchangeId id, int status) {
  const auto entry = jobs_.extract(id);
  const Job& job = entry.mapped();
  job.order->abandoned = true;
  held_ -= job.places;
  int64_t generated = 0;
  for (size_t i = 0; job.generating != nullptr && i < job.generating->choices.answers.size(); ++i) {
    const Answer& answer = job.generating->choices.answers[i];
    generated += answer.usage().generated_tokens;
    if (!answer.stop()) job.order->model->cancel(ticket_of(id, i));
  }
  if (job.is_back) {  // a worker may hold the order a moment longer, and the next request must find the model idle
    job.order->work = {};
    job.order->model.reset();
  }
  const std::string_view route = job.order->route->path;
  ++parts_.metrics->responses[{route, status}];
  if (status == 200) parts_.metrics->duration.add(seconds_since(job.arrival));
  if (!parts_.options->log_requests) return;
  parts_.options->log(fmt::format("{} {}: {} prompt tokens, {} new, {:.3f} s", status, route, job.prompt_tokens,
                                  generated, seconds_since(job.arrival)));
}

}  // namespace bitmill::server
