// From the sequences of a step to the few hundred bytes that tell the device about them.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "engine/transcript.h"
#include "models/network.h"

namespace bitmill {

struct Step;

/// One sequence's share of a step. The views need last only until the step is queued.
struct Segment {
  std::span<const int32_t> tokens;        // an id of -1 - j stands for draw j of the step before
  int64_t first_slot = 0;                 // the first token's place in its sequence's cache
  const Transcript* text = nullptr;       // for embeddings and positions; without it, a row's position is its slot
  std::span<const int32_t> pages;         // of the sequence, up to its last token here
  std::span<const int32_t> window_pages;  // the same for the caches with a window; empty if they share `pages`
  std::array<int32_t, 2> state_slots{};   // see `DeltaNet`; the second is for the state before any guess
  std::span<const int32_t> guess_states;  // for the state after each of the guesses that end `tokens`
  int64_t logit_rows = 0;                 // this many rows at the end get logits
  bool logits_first = false;              // or at the start
  int64_t second_text = 0;                // if not 0, the row where the second text of a pair starts
};

/// What a step's program does with its logits. `later` leaves them to ops of their own; see `Executor::queue_draws`.
enum class Drawing { none, greedy, sampled, later };

/// A step's share of a span of embeddings.
struct SpanRows {
  int64_t sequence = 0;
  int64_t first = 0;  // in the step
  int64_t count = 0;

  auto operator<=>(const SpanRows&) const = default;
};

/// `rests` only stores zeros in its caches. `logits` gives the head's in place of the model's.
enum class HeadUse { none, drafts, rests, logits };

/// Of a draft head's part in a step; see `Drafts`.
struct HeadShape {
  HeadUse use = HeadUse::none;
  int64_t guesses = 0;
  bool checked = false;
  bool common_only = false;
  bool assumes = false;
  bool sampled = false;
  int64_t end_tokens = 0;

  auto operator<=>(const HeadShape&) const = default;
};

/// All that a step's ops depend on. Steps of one shape run the same program, and differ only in their metadata.
struct StepShape {
  int64_t rows = 0;
  int64_t sequences = 0;
  int64_t single_rows = 0;
  int64_t logit_rows = 0;
  int64_t embedded_rows = 0;  // that come as vectors
  int64_t table_width = 0;    // pages
  int64_t guess_states = 0;   // the most of any sequence
  HeadShape head;
  Drawing drawing = Drawing::none;
  int64_t candidates = 0;  // the program's own draws pick among the ids below this
  bool window_table = false;
  bool states = false;
  bool adapters = false;
  bool rotary_positions = false;  // some row's position is not its slot
  bool rotary_axes = false;       // and some row's differs by axis
  bool token_types = false;
  std::vector<SpanRows> spans;

  auto operator<=>(const StepShape&) const = default;
};

/// The table's width grows in powers of two up to `max_pages`: few shapes, and little to upload for a short sequence.
int64_t table_width(int64_t pages, int64_t max_pages);
/// All that the segments decide.
StepShape shape_of(std::span<const Segment> segments, int64_t max_pages);

/// Where each array of a step's metadata lies in one buffer of 32-bit words.
class StepLayout {
 public:
  StepLayout(StepShape shape, int64_t input_width) : shape_(std::move(shape)), input_width_(input_width) {}

  /// On the device. With embeddings that is more than `pack` makes: see `Step::inputs`.
  [[nodiscard]] int64_t bytes() const {
    return (words_ + (shape_.embedded_rows > 0 ? shape_.rows * input_width_ : 0)) * 4;
  }
  void pack(std::span<const Segment> segments, std::span<const SampleSettings> settings,
            std::vector<int32_t>& words) const;

  /// Views of a copy of those words on the device. `earlier`, `caches` and `states` are left to the caller.
  [[nodiscard]] Step step(std::byte* metadata) const;
  /// Absent unless the step is sampled.
  [[nodiscard]] Tensor sample_settings(std::byte* metadata) const;

 private:
  int64_t place(int64_t words);

  StepShape shape_;
  int64_t input_width_;
  int64_t axes_ = shape_.rotary_axes ? kPositionAxes : shape_.rotary_positions ? 1 : 0;
  int64_t words_ = 0;
  int64_t ids_ = place(shape_.rows);
  int64_t slots_ = place(shape_.rows);
  int64_t positions_ = place(axes_ * shape_.rows);
  int64_t token_types_ = place(shape_.token_types ? shape_.rows : 0);
  int64_t starts_ = place(shape_.sequences + 1);
  int64_t logit_rows_ = place(shape_.logit_rows);
  int64_t settings_ = place(shape_.drawing == Drawing::sampled ? shape_.logit_rows * kSampleSettingsWords : 0);
  int64_t state_slots_ = place(shape_.states ? shape_.sequences * (2 + shape_.guess_states) : 0);
  int64_t adapters_ = place(shape_.adapters ? shape_.rows : 0);
  int64_t logit_adapters_ = place(shape_.adapters ? shape_.logit_rows : 0);
  int64_t page_table_ = place(shape_.sequences * shape_.table_width);
  int64_t window_table_ = shape_.window_table ? place(shape_.sequences * shape_.table_width) : page_table_;
  int64_t input_rows_ = place(shape_.embedded_rows > 0 ? shape_.rows : 0);
  int64_t span_starts_ = place(std::ssize(shape_.spans) * 2);
  int64_t inputs_ = place(shape_.embedded_rows * input_width_);
};

}  // namespace bitmill
