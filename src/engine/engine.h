// Generates for many requests at once: each step takes a token from those that decode and a chunk of the prompts.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "engine/request.h"
#include "models/network.h"

namespace bitmill {

constexpr int64_t kMaxDraftTokens = 15;
/// As many guesses as pay, down to none, by how many have been right and by the batch. A draft model makes up to 4.
constexpr int64_t kAutoDraftTokens = -1;

struct EngineOptions {
  int64_t context = 0;  // of one sequence; 0 is the model's, cut to what memory allows
  int64_t slots = 1;    // requests that run at once, while the others wait; 0 is as many as suit the device's memory
  /// Of all sequences together. 0 is `slots * context`, cut to what memory allows, but never below one context.
  int64_t cache_tokens = 0;
  KvType kv_type = KvType::f16;
  bool deterministic = false;      // a request's tokens and logprobs depend on nothing but the request
  int64_t draft_tokens = 0;        // the most tokens that a step guesses for a request; 0 turns speculation off
  const Network* draft = nullptr;  // guesses them, on the same device; if null, the draft head or n-grams do
  /// For benchmarks, since the text is then wrong: each guess counts as right with this probability, and a given number
  /// of them is always made.
  std::optional<double> assumed_acceptance;
  int64_t longest_span = 0;  // of embeddings, which matters where a step must hold one whole: `Network::joint_spans`
};

struct EngineStats {
  int64_t waiting = 0;  // requests
  int64_t running = 0;
  int64_t pages = 0;  // of `kPageTokens`; the sum of the next three
  int64_t pages_free = 0;
  int64_t pages_in_use = 0;  // by running requests
  int64_t pages_cached = 0;  // kept for their prefix, until they are needed
  // The rest count from the engine's start.
  int64_t steps = 0;
  int64_t preemptions = 0;
  int64_t prompt_tokens = 0;  // of the requests that have begun to run
  int64_t cached_tokens = 0;  // of those
  int64_t generated_tokens = 0;
  int64_t drafted_tokens = 0;
  int64_t accepted_tokens = 0;  // of those
};

/// For one thread at a time, but for `check` and the sizes, which any thread may call at any time.
class Engine {
 public:
  using LogitSink = std::function<void(int64_t position, std::span<const float> logits)>;

  /// The network's weights are on the device, and both outlive the engine.
  Engine(Device& device, const Network& network, const EngineOptions& options);
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  [[nodiscard]] int64_t context() const;
  [[nodiscard]] int64_t slots() const;
  [[nodiscard]] int64_t cache_tokens() const;
  /// Throws `invalid_argument`, with the counts, for what `submit` would refuse.
  void check(const Request& request) const;

  /// Ids from `size` on are never drawn: a model may have more rows than its tokenizer has tokens.
  void limit_vocabulary(int64_t size);
  /// Compiles the kernels that mixed traffic will meet. The engine must be idle, and its vocabulary limited by now.
  void warm_up();

  /// Checks and queues a request. The queue has no bound of its own.
  RequestId submit(Request request);
  /// Frees the request's pages at once, and no more of its tokens come. Does nothing if it has finished.
  void cancel(RequestId request);
  [[nodiscard]] bool busy() const;
  /// Finishes one step and returns its tokens: perhaps none, perhaps several of one request, in order. They last until
  /// the next `step`. An error ends every request and empties the cache; the engine is then idle, and can be used
  /// again.
  std::span<const Drawn> step();
  [[nodiscard]] EngineStats stats() const;

  /// How much of its prompt this request would find in the cache now.
  [[nodiscard]] int64_t cached_tokens(Request request) const;
  /// Gives the logits after each token, a step of at most `chunk` rows at a time. The engine must be idle.
  /// Throws `bad_file` if any is NaN or infinite. `of_head` asks for the draft head's, after each token but the first.
  void score(std::span<const int32_t> tokens, int64_t chunk, const LogitSink& sink, bool of_head = false);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace bitmill
