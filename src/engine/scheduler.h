// Chooses the rows of each step, and turns its draws into the tokens of requests.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "engine/draft_policy.h"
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
  [[nodiscard]] int64_t cached_tokens(const Transcript& text) const;
  void score(std::span<const int32_t> tokens, int64_t chunk, const Engine::LogitSink& sink);

 private:
  struct Sequence {
    RequestId id = 0;
    LogitRules rules;
    Transcript text;  // the prompt, then the draws that the host has seen
    Request request;  // its prompt has moved to `text`
    int64_t prompt_size = 0;
    int64_t end = 0;                       // the size of `text` at which the request finishes
    int64_t scored = 0;                    // the prompt's tokens from here on still need their logprobs
    std::optional<int64_t> cached_tokens;  // from when it first ran
    Lease lease;                           // `fed` is at most one beyond `text`
    int unseen = 0;                        // queued steps that draw for it
    int32_t last_draw = 0;                 // the id that stands for the draw still on the device
    std::vector<int32_t> guesses;          // in the step being planned or awaited
    std::vector<int32_t> checked;          // the rows of that step: unfed tokens, then guesses
    DraftPolicy::Record record;
    int64_t dead_end = -1;     // a place in `text` for which the awaited step's mask allows no token
    bool is_isolated = false;  // see `retry_alone`

    [[nodiscard]] int64_t size() const { return text.size(); }
    /// The last token of a request is drawn but never fed.
    [[nodiscard]] bool wants_rows() const { return lease.fed < end - 1; }
    [[nodiscard]] bool is_answering() const { return size() + unseen > prompt_size && scored == prompt_size; }
    [[nodiscard]] int64_t unfed() const { return std::max<int64_t>(size() - lease.fed, 1); }
  };
  struct Share {
    Sequence* sequence;
    int64_t rows;
  };
  /// One sequence's draws in a step. The sequences' draws follow one another in the order of their segments.
  struct Awaited {
    RequestId request;
    int64_t place;  // in its text, of the first token drawn
    int64_t rows;
  };
  struct QueuedStep {
    std::vector<Awaited> awaited;
    int64_t rows = 0;          // of all those
    bool draws_later = false;  // they wait until the host has seen every earlier step
  };

  // Planning a step, in planning.cpp.
  [[nodiscard]] bool may_run_ahead() const;
  [[nodiscard]] int64_t guess_allowance(const Sequence& s) const;
  void make_guesses();
  void plan_step();
  bool add_share(Sequence& s);
  int64_t keep_spans_whole(const Sequence& s, int64_t rows);
  bool admit_next();
  [[nodiscard]] bool would_gain_by_waiting(const Sequence& s, int64_t cached) const;
  void preempt_newest();

  bool queue_step();
  void queue_transfers();
  void add_segment(Sequence& s, int64_t rows, QueuedStep& step);
  void describe_draws(const QueuedStep& step);
  void describe_draws(Sequence& s, const Awaited& awaited);
  void queue_late_draws();

  // What becomes of the draws, in collecting.cpp.
  void collect_step();
  void collect(Sequence& s, const Awaited& awaited, const StepResult& result, int64_t row);
  [[nodiscard]] Drawn read_draw(const Sequence& s, int64_t place, const StepResult& result, int64_t row) const;
  void measure_guess(Sequence& s, int32_t drawn);
  void retry_alone(Sequence& s, int64_t place);
  void reset();

  Device* device_;
  const Network* network_;
  NetworkPlan plan_;
  KvPool pool_;
  Executor executor_;
  PrefixCache cache_;
  std::unique_ptr<Drafter> drafter_;
  DraftPolicy policy_;

  RequestId last_id_ = 0;
  std::map<RequestId, Sequence> sequences_;
  // Both in the order of arrival, and all that run arrived before all that wait, but for those that were retried.
  std::vector<Sequence*> running_;
  std::deque<Sequence*> waiting_;
  std::deque<QueuedStep> queued_;  // that the host has not yet collected
  EngineStats counts_;

  // Of one step; kept for their memory.
  std::vector<Share> shares_;
  int64_t spare_rows_ = 0;     // beyond one for each sequence that runs
  int64_t spare_draws_ = 0;    // likewise
  int64_t withheld_rows_ = 0;  // that the step could hold too, but for the answers that it would delay
  std::vector<Segment> segments_;
  Draws draws_;
  std::vector<Drawn> drawn_;
};

}  // namespace bitmill
