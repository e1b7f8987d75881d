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
  [[nodiscard]] int64_t cached_tokens(Request request) const;
  void score(std::span<const int32_t> tokens, int64_t chunk, const Engine::LogitSink& sink, bool of_head);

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
    int64_t last_step = -1;                // the last one that draws for it, counted from 1, unless the head rested
    int32_t last_index = 0;                // of its segment there
    int32_t last_draw = 0;  // of that step's draws, the one with its last token; the first while guesses are unsure
    std::vector<int32_t> guesses;  // of the oldest step that is not collected, once the host has them
    std::vector<int32_t> ids;      // the rows of the step being queued, if the text lacks some
    DraftPolicy::Record record;
    int64_t dead_end = -1;     // a place in `text` for which the awaited step's mask allows no token
    bool is_isolated = false;  // see `retry_alone`

    [[nodiscard]] int64_t size() const { return text.size(); }
    /// The last token of a request is drawn but never fed.
    [[nodiscard]] bool wants_rows() const { return lease.fed < end - 1; }
    [[nodiscard]] bool is_answering() const { return size() + unseen > prompt_size && scored == prompt_size; }
    [[nodiscard]] int64_t unfed() const { return std::max<int64_t>(size() - lease.fed, 1); }
    [[nodiscard]] bool is_decoding() const { return is_answering() && unfed() == 1; }
    [[nodiscard]] int64_t room_for_guesses() const { return end - (size() + unseen + lease.unsure) - 1; }
  };
  struct Share {
    Sequence* sequence;
    int64_t rows;
    int64_t guesses = 0;  // in further rows
  };
  /// One sequence's draws in a step. The sequences' draws follow one another in the order of their segments.
  struct Awaited {
    RequestId request;
    int64_t place;  // in its text, of the first token drawn, once the steps before are collected
    int64_t rows;
    int64_t guesses = 0;  // among those
    int64_t assumed = 0;  // to be right, if the policy pretends
  };
  struct QueuedStep {
    std::vector<Awaited> awaited;
    int64_t rows = 0;          // of all those
    int64_t drafts = 0;        // the head's guesses for each sequence, checked or not
    bool draws_later = false;  // they wait until the host has seen every earlier step
  };

  /// Leaves the request without its prompt and its embeddings.
  Transcript take_text(Request& request) const;

  // Planning a step, in planning.cpp.
  void plan_step();
  bool add_share(Sequence& s);
  int64_t keep_spans_whole(const Sequence& s, int64_t rows);
  bool admit_next();
  [[nodiscard]] bool would_gain_by_waiting(const Sequence& s, int64_t cached) const;
  void preempt_newest();

  // Speculation, in guessing.cpp.
  [[nodiscard]] bool may_run_ahead() const;
  [[nodiscard]] int64_t guess_allowance(const Sequence& s) const;
  void plan_guesses();
  /// Returns how many it planned.
  int64_t plan_host_guesses(int64_t most);
  void plan_head_guesses(int64_t most);
  bool reserve_guesses(Sequence& s, int64_t count);
  static void read_guesses(Sequence& s, const QueuedStep& step, const Awaited& awaited, const StepResult& result);
  /// Returns how many were right.
  int64_t settle_guesses(Sequence& s, const Awaited& awaited, const StepResult& result, int64_t row);
  void measure_guess(Sequence& s, int32_t drawn);

  bool queue_step();
  void queue_transfers();
  [[nodiscard]] std::span<const int32_t> ids_of(const Share& share) const;
  void add_segment(const Share& share, QueuedStep& step);
  void describe_draws(const QueuedStep& step);
  void describe_draws(Sequence& s, const Awaited& awaited);
  void queue_late_draws();

  // What becomes of the draws, in collecting.cpp.
  void collect_step();
  void collect(Sequence& s, const Awaited& awaited, const StepResult& result, int64_t row);
  [[nodiscard]] Drawn read_draw(const Sequence& s, int64_t place, const StepResult& result, int64_t row) const;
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
  Drafts drafts_;
  Draws draws_;
  std::vector<Drawn> drawn_;
};

}  // namespace bitmill
