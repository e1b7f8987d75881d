// Generates for several sequences at once: each step takes a token from those that decode and a chunk of the prompts.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <functional>
#include <span>
#include <vector>

#include "engine/executor.h"
#include "engine/kv_pool.h"
#include "engine/sampling.h"

namespace bitmill {

struct EngineOptions {
  int64_t context = 0;  // of one sequence; 0 is the model's, cut to what memory allows
  int64_t slots = 1;
  KvType kv_type = KvType::f16;
};

struct Request {
  std::vector<int32_t> prompt;
  int64_t max_tokens = 1;  // the context may end it sooner
  Sampling sampling;
  std::vector<int32_t> end_tokens;
};

enum class Finish { not_yet, end_token, max_tokens, context_full };

struct Drawn {
  int64_t slot = 0;
  int32_t token = 0;
  Finish finish = Finish::not_yet;
};

/// A slot holds one sequence, and keeps its cache from one request to the next. For one thread at a time.
class Engine {
 public:
  using LogitSink = std::function<void(int64_t position, std::span<const float> logits)>;

  /// The network's weights are on the device, and both outlive the engine.
  Engine(Device& device, const Network& network, const EngineOptions& options);
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  [[nodiscard]] int64_t context() const { return context_; }
  /// Ids from `size` on are never drawn: a model may have more rows than its tokenizer has tokens.
  void limit_vocabulary(int64_t size);

  /// Replaces the slot's request. Returns how many tokens of the prompt were already in its cache.
  int64_t start(int64_t slot, Request request);
  /// Ends the slot's request, and gives back all of its cache but the first `keep` tokens, or those too if the
  /// ring has lost some of their last window.
  void stop(int64_t slot, int64_t keep = INT64_MAX);
  [[nodiscard]] bool busy() const;
  /// Finishes one step and returns its tokens, if any. They last until the next call. An error empties every slot.
  std::span<const Drawn> step();

  /// Gives the logits after each token, a step of at most `chunk` rows at a time. The engine must be idle.
  void score(std::span<const int32_t> tokens, int64_t chunk, const LogitSink& sink);

 private:
  struct Slot {
    Request request;              // its prompt has moved to `tokens`
    std::vector<int32_t> tokens;  // the prompt, then the draws that the host has seen
    std::vector<int32_t> pages;
    int64_t fed = 0;          // positions in the cache once the queued steps have run; at most one beyond `tokens`
    int64_t end = 0;          // the size of `tokens` at which the request finishes; 0 if there is none
    int64_t overwritten = 0;  // the ring has lost the positions below this
    int32_t last_draw = 0;    // the id that stands for the draw still on the device
    uint64_t requests = 0;    // tells a stopped request's draws from those of its successor
    Finish at_end = Finish::max_tokens;

    /// The last token of a request is drawn but never fed.
    [[nodiscard]] bool wants_rows() const { return fed < end - 1; }
    [[nodiscard]] int64_t unfed() const { return std::max<int64_t>(std::ssize(tokens) - fed, 1); }
  };
  struct PendingDraw {
    int64_t slot;
    uint64_t request;
  };

  void check_tokens(std::span<const int32_t> tokens, int64_t room) const;
  [[nodiscard]] Ring ring_of(int64_t slot) const { return {slot * limits_.ring_pages, limits_.ring_pages}; }
  bool queue_step();
  int64_t add_segment(int64_t slot, int64_t max_rows, std::vector<PendingDraw>& draws);
  void collect_step();

  Device* device_;
  int64_t vocab_;
  int64_t candidates_;
  int64_t window_;
  int64_t context_;
  StepLimits limits_;
  KvPool pool_;
  Executor executor_;
  std::vector<Slot> slots_;
  std::deque<std::vector<PendingDraw>> queued_;  // for each step that the host has not yet collected
  std::vector<Segment> segments_;
  std::vector<Drawn> drawn_;
};

}  // namespace bitmill
