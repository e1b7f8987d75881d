#include "session/registry.h"

#include <algorithm>
#include <exception>
#include <tuple>
#include <utility>

#include "base/error.h"

namespace bitmill {

Registry::Registry(const std::vector<ModelCard>& cards, Options options)
    : options_(std::move(options)), entries_(cards.size()) {
  for (size_t i = 0; i < cards.size(); ++i) entries_[i].card = cards[i];
}

std::vector<ModelCard> Registry::cards() const {
  const std::scoped_lock lock(mutex_);
  std::vector<ModelCard> all;
  for (const Entry& entry : entries_) all.push_back(entry.card);
  return all;
}

/// The caller holds the mutex.
Registry::Lease Registry::make_lease(Entry& entry) {
  ++entry.leases;
  return {entry.thread.get(), [this, &entry](ModelThread*) {
            const std::scoped_lock lock(mutex_);
            entry.last_use = ++uses_;
            if (--entry.leases == 0 && !entry.card.loaded) changed_.notify_all();
          }};
}

Registry::Lease Registry::try_lease(size_t model) {
  const std::scoped_lock lock(mutex_);
  return entries_[model].card.loaded ? make_lease(entries_[model]) : nullptr;
}

void Registry::lease(size_t model, Waiter waiter) {
  std::unique_lock lock(mutex_);
  Entry& entry = entries_[model];
  if (entry.card.loaded) {
    Lease granted = make_lease(entry);
    lock.unlock();
    return waiter(std::move(granted), {});
  }
  if (entry.waiters.empty()) wanted_.push_back(model);
  entry.waiters.push_back(std::move(waiter));
  changed_.notify_all();
}

/// If more than `keep` models are loaded. It takes an idle one if it can; a busy one first finishes its requests.
bool Registry::unload_one(int64_t keep) {
  std::unique_lock lock(mutex_);
  if (std::ranges::count_if(entries_, [](const Entry& entry) { return entry.card.loaded; }) <= keep) return false;
  Entry& entry = *std::ranges::min_element(
      entries_, {}, [](const Entry& one) { return std::tuple(!one.card.loaded, one.leases > 0, one.last_use); });
  entry.card.loaded = false;
  changed_.wait(lock, [&] { return entry.leases == 0 || stopped_; });
  if (stopped_) fail(ErrorKind::unsupported, "the server is stopping");
  const std::unique_ptr<ModelThread> thread = std::move(entry.thread);
  lock.unlock();
  thread->join();
  options_.log("unloaded: " + entry.card.name);
  return true;
}

/// Other models give way until this one fits, with the context that it would have alone.
std::unique_ptr<Session> Registry::open(const ModelCard& card) {
  while (true) {
    auto session = std::make_unique<Session>(card.source, options_.model);
    session->text().require_sound();  // before anything is unloaded, or the weights are read
    if (options_.max_loaded > 0) unload_one(options_.max_loaded - 1);
    const LoadedModel& model = session->model();
    while (model.network().weights.bytes() > model.device().memory().free && unload_one(0)) {
    }
    try {
      session->load(options_.model, options_.capacity);
      const bool cramped = options_.model.context == 0 && session->context() < model.network().context;
      if ((cramped || model.placement().is_tight()) && unload_one(0)) continue;
      session->warm_up();
      return session;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::out_of_memory || !unload_one(0)) throw;
    }
  }
}

void Registry::check(size_t model) {
  ModelCard& card = entries_[model].card;
  ModelCard whole = filled_in(card, Session(card.source, options_.model));
  const std::scoped_lock lock(mutex_);
  card = std::move(whole);
}

Registry::Lease Registry::load(size_t model) {
  if (Lease loaded = try_lease(model)) return loaded;
  Entry& entry = entries_[model];
  auto thread = std::make_unique<ModelThread>(open(entry.card), options_.report, [this] { stop(); });
  ModelCard card = filled_in(entry.card, thread->session());
  card.context = thread->session().context();
  card.loaded = true;
  const std::scoped_lock lock(mutex_);
  entry.thread = std::move(thread);
  entry.card = std::move(card);
  return make_lease(entry);
}

void Registry::serve_waiters(size_t model) {
  Lease granted;
  std::string error;
  try {
    granted = load(model);
    options_.log(fmt::format("loaded: {} {}", entries_[model].card.name, granted->session().summary()));
  } catch (const std::exception& cause) {
    error = fmt::format("{} could not be loaded: {}", entries_[model].card.name, cause.what());
    options_.log(error);
  }
  std::unique_lock lock(mutex_);
  const std::vector<Waiter> waiters = std::exchange(entries_[model].waiters, {});
  lock.unlock();
  // The last gets this thread's own lease, which would otherwise count as a use whenever the thread next ran.
  for (const Waiter& waiter : waiters) waiter(&waiter == &waiters.back() ? std::exchange(granted, {}) : granted, error);
}

void Registry::run() {
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return stopped_ || !wanted_.empty(); });
    if (stopped_) break;
    const size_t model = wanted_.front();
    wanted_.pop_front();
    lock.unlock();
    serve_waiters(model);
  }
  std::exception_ptr failure;
  for (Entry& entry : entries_) {
    try {
      if (entry.thread) entry.thread->join();
    } catch (...) {
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void Registry::stop() {
  const std::scoped_lock lock(mutex_);
  stopped_ = true;
  changed_.notify_all();
}

}  // namespace bitmill
