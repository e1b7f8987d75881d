// A draft head's part in a step. Before the model runs, the head makes the guesses that the step checks, one after
// another or as one block. After the draws, it fills its cache for the step's rows, and the right guesses are counted.
//
// The next step may be queued before the host knows that count. Its words are then packed as if no guess were right,
// and come with patches, from which the device takes the true ones.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "engine/draws.h"
#include "engine/step_layout.h"

namespace bitmill {

/// What the head needs of a segment.
struct HeadSegment {
  Sampling sampling;
  std::span<const int32_t> end_tokens;
  int32_t last_draw = 0;  // of the step before: the one that drew the first token
  int32_t assumed = 0;    // see `Accept`
  // If the host has not seen which guesses of that step were right:
  int32_t unsure = 0;               // how many it made
  int32_t index = 0;                // of the sequence's segment there
  std::span<const int32_t> states;  // to start from if 1, 2... were right
};

/// What a step asks of the head.
struct Drafts {
  int64_t count = 0;     // for every segment
  bool checked = false;  // they are each segment's last rows. If not, they only show how good the head is
  bool common_only = false;
  bool assumes = false;
  bool rests = false;  // see `DraftPolicy::begin_step`
  std::vector<HeadSegment> segments;

  [[nodiscard]] HeadShape shape() const;
};

/// Where a step's ops find what they share, on the device.
struct HeadMemory {
  std::byte* words = nullptr;
  std::byte* results = nullptr;
  ResultLayout layout;
  Tensor features;  // f32 [layout.capacity, hidden]: for each draw, from one step to the next
  Tensor zeros;     // f32 [sequences, as wide as any key of the head]
};

class HeadStep {
 public:
  /// The network has a head, which the shape uses.
  HeadStep(const Network& network, const StepShape& shape);

  /// Of the head's own words, without patches.
  [[nodiscard]] int64_t bytes() const { return words_ * size_of(DType::i32); }
  void pack(std::span<const Segment> segments, const Drafts& drafts, std::vector<int32_t>& words) const;
  /// Appends the patches to the head's `words`, and returns the ops that apply them, if any. They must run as a program
  /// of their own. `step_words` are those of the step, which lie at `metadata` on the device.
  std::vector<Op> add_patches(std::span<const Segment> segments, const Drafts& drafts, std::span<int32_t> step_words,
                              std::byte* metadata, const HeadMemory& memory, std::vector<int32_t>& words) const;
  /// The most that those two can make.
  [[nodiscard]] int64_t most_bytes() const;

  // These add ops, and return the bytes that they take of `scratch`. `step` is the model's.
  int64_t emit_guesses(const Step& step, const HeadMemory& memory, std::byte* scratch, std::vector<Op>& ops) const;
  /// `x` is the residual stream after the last block. For `HeadUse::logits` it fills `logits` and no more.
  int64_t emit_after_draws(Step step, const Tensor& x, const Tensor& logits, const HeadMemory& memory,
                           std::byte* scratch, std::vector<Op>& ops) const;

 private:
  int64_t place(int64_t words);
  void pack_chain(std::span<const Segment> segments, const Drafts& drafts, std::vector<int32_t>& words) const;
  void pack_block(std::span<const Segment> segments, const Drafts& drafts, std::vector<int32_t>& words) const;
  /// Absent unless the guesses are sampled.
  [[nodiscard]] Tensor block_settings(std::byte* words) const;
  void emit_rest(const Step& step, const HeadMemory& memory, std::byte* scratch, std::vector<Op>& ops) const;
  [[nodiscard]] int64_t pass_offset(int64_t guess) const { return passes_ + guess * pass_.bytes() / 4; }

  const Network* network_;
  StepShape shape_;
  StepLayout pass_;  // that makes one guess for each sequence
  bool is_block_;
  int64_t guesses_ = shape_.head.guesses * shape_.sequences;
  int64_t words_ = 0;
  int64_t ids_ = place(shape_.rows);
  /// The rows that the guesses come from: the block's, or for a chain those of the features that it starts with.
  int64_t sources_ = place(is_block_ ? guesses_ : std::min(guesses_, shape_.sequences));
  int64_t assumed_ = place(shape_.head.assumes ? shape_.sequences : 0);
  int64_t ends_ = place(shape_.sequences * shape_.head.end_tokens);
  int64_t passes_ = place(is_block_ ? guesses_ * kSampleSettingsWords : shape_.head.guesses * pass_.bytes() / 4);
};

}  // namespace bitmill
