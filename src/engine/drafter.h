// Guesses how texts go on, for speculative decoding. A wrong guess costs time, and never changes the text.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "engine/memory_plan.h"

namespace bitmill {

struct Guess {
  std::span<const int32_t> text;
  Sampling sampling;
  int64_t most = 0;
  std::vector<int32_t>* tokens = nullptr;  // empty; gets up to `most`
  std::string_view scope;                  // see `Request::cache_scope`
};

class Drafter {
 public:
  virtual ~Drafter() = default;
  /// Whether a guess is likely once this text has one more token.
  [[nodiscard]] virtual bool is_promising(std::span<const int32_t> text) const = 0;
  /// Guesses only ids below `candidates`, or ids from the text.
  virtual void guess(std::span<const Guess> guesses, int64_t candidates) = 0;
  virtual void warm_up(int64_t /*candidates*/) {}
};

/// Continues a text as it went on after the last time that it ended in the same way.
std::unique_ptr<Drafter> make_ngram_drafter();
std::unique_ptr<Drafter> make_model_drafter(Device& device, const Network& network, const NetworkPlan& plan,
                                            KvType kv_type);

}  // namespace bitmill
