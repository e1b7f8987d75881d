// The models that a server offers. Each is loaded when it is first asked for, and the one that was used longest ago
// makes room for it.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "session/model_card.h"
#include "session/model_thread.h"

namespace bitmill {

/// For any thread, but for `check`, `load` and `run`, which share one.
class Registry {
 public:
  /// A model stays loaded for as long as there is a lease on it. None may outlive the registry.
  using Lease = std::shared_ptr<ModelThread>;
  /// Gets no lease if the model could not be loaded.
  using Waiter = std::function<void(Lease lease, const std::string& error)>;

  struct Options {
    ModelOptions model;
    Capacity capacity;
    int64_t max_loaded = 0;  // 0: as many as fit
    ModelThread::Reporter report;
    std::function<void(std::string_view line)> log;
  };

  Registry(const std::vector<ModelCard>& cards, Options options);

  [[nodiscard]] std::vector<ModelCard> cards() const;
  /// Of the model with this index among the cards, or null if it is not loaded.
  Lease try_lease(size_t model);
  /// The waiter is called at once if the model is loaded, and otherwise by `run`.
  void lease(size_t model, Waiter waiter);

  /// Finds a model and fills in its card, without loading it, or throws.
  void check(size_t model);
  /// Loads a model now, or throws.
  Lease load(size_t model);
  /// Loads what is asked for until `stop`, or until a device breaks, which it throws. No report comes afterwards.
  void run();
  void stop();

 private:
  struct Entry {
    ModelCard card;
    int64_t leases = 0;
    uint64_t last_use = 0;
    std::vector<Waiter> waiters;
    std::unique_ptr<ModelThread> thread;
  };

  Lease make_lease(Entry& entry);
  std::unique_ptr<Session> open(const ModelCard& card);
  bool unload_one(int64_t keep);
  void serve_waiters(size_t model);

  const Options options_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<size_t> wanted_;
  uint64_t uses_ = 0;
  bool stopped_ = false;
  std::vector<Entry> entries_;  // last, since a thread's unfinished tasks hold leases
};

}  // namespace bitmill
