// Chooses the rows of each step, and turns its draws into the tokens of requests.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "engine/drafter.h"
#include "engine/logit_rules.h"
#include "engine/prefix_cache.h"

namespace bitmill {

/// `Engine` without its checks; see there for what the calls mean.
class Scheduler {
 public:
  /// Takes its sizes from the plan, not from the options. The drafter may be null.
  Scheduler(Device& device, const Network& network, const NetworkPlan& plan, const EngineOptions& options,
            std::unique_ptr<Drafter> drafter);
  ~Scheduler();
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;

  void limit_vocabulary(int64_t size);
  void warm_up();
  RequestId submit(Request request);
  void cancel(RequestId id);
  [[nodiscard]] bool busy() const { return !sequences_.empty(); }
  std::span<const Drawn> step();
  [[nodiscard]] EngineStats stats() const;
  [[nodiscard]] int64_t cached_tokens(std::span<const int32_t> prompt) const { return cache_.find(prompt).length; }
  void score(std::span<const int32_t> tokens, int64_t chunk, const Engine::LogitSink& sink);

 private:
  struct Sequence {
    RequestId id = 0;
    LogitRules rules;
    Request request;              // its prompt has moved to `tokens`
    std::vector<int32_t> tokens;  // the prompt, then the draws that the host has seen
    int64_t prompt_size = 0;
    int64_t end = 0;                       // the size of `tokens` at which the request finishes
    std::optional<int64_t> cached_tokens;  // from when it first ran
    Lease lease;                           // `fed` is at most one beyond `tokens`
    int unseen = 0;                        // queued steps that draw for it
    int32_t last_draw = 0;                 // the id that stands for the draw still on the device
    std::vector<int32_t> guesses;          // in the step being planned or awaited
    std::vector<int32_t> checked;          // the rows of that step: unfed tokens, then guesses
    Backoff backoff;

    [[nodiscard]] int64_t size() const { return std::ssize(tokens); }
    /// The last token of a request is drawn but never fed.
    [[nodiscard]] bool wants_rows() const { return lease.fed < end - 1; }
    [[nodiscard]] int64_t unfed() const { return std::max<int64_t>(size() - lease.fed, 1); }
  };
  struct Share {
    Sequence* sequence;
    int64_t rows;
  };
  struct AwaitedDraw {
    RequestId request;
    int64_t row;  // its first among the step's draws
  };

  // Planning a step, in planning.cpp.
  [[nodiscard]] bool may_run_ahead() const;
  [[nodiscard]] int64_t guess_allowance(const Sequence& s) const;
  void make_guesses();
  void plan_step();
  bool add_share(Sequence& s);
  bool admit_next();
  [[nodiscard]] bool would_gain_by_waiting(const Sequence& s, int64_t cached) const;
  void preempt_newest();

  bool queue_step();
  void add_segment(Sequence& s, int64_t rows, std::vector<AwaitedDraw>& awaited);
  void collect_step();
  void collect(Sequence& s, const StepResult& result, int64_t row);
  void reset();

  Device* device_;
  int64_t vocab_;
  NetworkPlan plan_;
  int64_t draft_tokens_;
  KvPool pool_;
  Executor executor_;
  PrefixCache cache_;
  std::unique_ptr<Drafter> drafter_;

  RequestId last_id_ = 0;
  std::map<RequestId, Sequence> sequences_;
  // Both in the order of arrival, and all that run arrived before all that wait.
  std::vector<Sequence*> running_;
  std::deque<Sequence*> waiting_;
  std::deque<std::vector<AwaitedDraw>> queued_;  // for each step that the host has not yet collected
  EngineStats counts_;

  // Of one step; kept for their memory.
  std::vector<Share> shares_;
  int64_t spare_rows_ = 0;  // beyond one for each sequence that runs
  std::vector<Segment> segments_;
  Draws draws_;
  std::vector<Drawn> drawn_;
};

}  // namespace bitmill
