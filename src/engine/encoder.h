// Embeds texts with an encoder: many whole sequences in each step, with no padding.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/executor.h"
#include "engine/kv_pool.h"

namespace bitmill {

/// For one thread at a time.
class Encoder {
 public:
  /// The network has a pooling. Its weights are on the device, and both outlive the encoder. A `context` of 0 is the
  /// model's.
  Encoder(Device& device, const Network& network, int64_t context, KvType kv_type, bool deterministic);

  [[nodiscard]] int64_t context() const { return context_; }
  /// One pooled vector for each sequence. Checks them all before it runs any. Throws `bad_file` for NaN or infinity.
  std::vector<std::vector<float>> embed(std::span<const std::vector<int32_t>> sequences,
                                        Output wanted = Output::embedding);

 private:
  void check(std::span<const int32_t> tokens, size_t index) const;
  /// The leading sequences that fit in one step.
  [[nodiscard]] std::vector<Segment> take_step(std::span<const std::vector<int32_t>> sequences) const;

  const Network* network_;
  int64_t context_;
  StepLimits limits_;
  std::vector<int32_t> pages_;  // all of them: nothing stays in the cache after a step
  KvPool pool_;
  Executor executor_;
};

}  // namespace bitmill
