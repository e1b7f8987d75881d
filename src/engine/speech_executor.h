// Runs a network that transcribes. Each slot holds one window of sound, and the text that has been written for it.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "engine/kv_pool.h"

namespace bitmill {

class Graph;
struct Step;

/// For one thread at a time.
class SpeechExecutor {
 public:
  /// One slot's share of a step.
  struct Feed {
    int64_t slot = 0;
    int64_t position = 0;  // of the first token; what the slot had from there on is forgotten
    std::span<const int32_t> tokens;
  };

  /// The network's weights are on the device, and both outlive this. `slots` of 0 is as many as suit the device.
  SpeechExecutor(Device& device, const Network& network, int64_t slots, KvType kv_type, bool deterministic);

  [[nodiscard]] int64_t slots() const { return slots_; }
  /// Whether the first step of each size takes far longer than the others.
  [[nodiscard]] bool compiles() const { return device_->is_asynchronous(); }
  /// The most tokens of one feed.
  [[nodiscard]] int64_t longest_feed() const { return longest_feed_; }

  /// Queues the encoder on [frames, bands].
  void listen(int64_t slot, std::span<const float> window);
  /// The logits after each feed's last token, until the next call. Feeds of one token come first. Throws `bad_file` for
  /// NaN or infinity.
  std::span<const float> decode(std::span<const Feed> feeds);

 private:
  struct Compiled {
    std::unique_ptr<Program> program;
    Tensor logits;
  };

  /// Puts the values after those in `words_`, and returns where they will lie on the device.
  Tensor place(int64_t rows, std::span<const int32_t> values);
  /// A feed's rows start at the position `first(feed)`, in a cache with `pages` for each slot.
  Batch place_batch(std::span<const Feed> feeds, int64_t pages, const std::function<int64_t(const Feed&)>& first);
  Step listening_step(int64_t slot);
  Step decoding_step(std::span<const Feed> feeds);
  void upload_words();

  Device* device_;
  const Network* network_;
  bool deterministic_;
  int64_t text_pages_;  // of each slot
  int64_t sound_pages_;
  int64_t longest_feed_;
  int64_t slots_;
  KvPool text_;
  KvPool sound_;
  Tensor frames_;
  Buffer frame_memory_;
  Buffer metadata_;
  Buffer scratch_;
  std::vector<int32_t> words_;
  std::unique_ptr<Program> encoder_;
  std::map<size_t, Compiled> decoders_;  // of steps that feed one token to each of so many slots
  std::unique_ptr<Readback> readback_;
};

}  // namespace bitmill
