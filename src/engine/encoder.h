// Embeds or scores texts with an encoder: many whole sequences in each step, with no padding.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/executor.h"
#include "engine/kv_pool.h"

namespace bitmill {

struct EncoderInput {
  std::vector<int32_t> tokens;
  int64_t second_text = 0;  // as in `Segment`
};

/// For one thread at a time.
class Encoder {
 public:
  /// The network has a pooling. Its weights are on the device, and both outlive the encoder. A `context` of 0 is the
  /// model's.
  Encoder(Device& device, const Network& network, int64_t context, KvType kv_type, bool deterministic);

  /// For the cache, and steps of the usual size with the back end's scratch.
  static int64_t least_memory(const Device& device, const Network& network, int64_t context, KvType kv_type);

  [[nodiscard]] int64_t context() const { return context_; }
  /// For each input its vector, or a classifier's scores. `dimensions` is as in `Pooling::finish`. Checks all inputs
  /// before it runs any. Throws `bad_file` for NaN or infinity.
  std::vector<std::vector<float>> embed(std::span<const EncoderInput> inputs, int64_t dimensions = 0);

 private:
  void check(std::span<const int32_t> tokens, size_t index) const;
  /// The leading sequences that fit in one step.
  [[nodiscard]] std::vector<Segment> take_step(std::span<const EncoderInput> inputs) const;
  /// Takes pooled rows through the dense layers.
  void project(std::vector<float>& pooled, int64_t rows);

  Device* device_;
  const Network* network_;
  bool deterministic_;
  int64_t context_;
  int64_t usual_rows_;  // of a step, unless one text has more
  StepLimits limits_;
  std::vector<int32_t> pages_;  // all of them: nothing stays in the cache after a step
  KvPool pool_;
  Executor executor_;
  Buffer projected_;  // the rows before and after each dense layer
};

}  // namespace bitmill
