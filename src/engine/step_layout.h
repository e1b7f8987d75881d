// From the sequences of a step to the few hundred bytes that tell the device about them.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "models/graph.h"

namespace bitmill {

/// One sequence's share of a step. The views need last only until the step is queued.
struct Segment {
  std::span<const int32_t> tokens;        // an id of -1 - j stands for draw j of the step before
  int64_t position = 0;                   // of the first token
  std::span<const int32_t> pages;         // of the sequence, up to its last token here
  std::span<const int32_t> window_pages;  // the same for the caches with a window; empty if they share `pages`
  std::array<int32_t, 2> state_slots{};   // see `DeltaNet`
  int64_t logit_rows = 0;                 // this many rows at the end get logits
};

/// How each row of a step's logits becomes a token.
struct Draws {
  int64_t candidates = 0;  // they pick among the ids below this; 0 makes no draws
  std::vector<SampleSettings> settings;
  std::vector<int32_t> change_ends;
  std::vector<LogitChange> changes;
  std::optional<int64_t> logprobs;  // the most that any row wants

  [[nodiscard]] int64_t rows() const { return std::ssize(settings); }
  void add(const SampleSettings& row, std::span<const LogitChange> row_changes, std::optional<int64_t> row_logprobs);
  /// Keeps `candidates`.
  void clear();
};

/// All that a step's ops depend on. Steps of one shape run the same program, and differ only in their metadata.
struct StepShape {
  int64_t rows = 0;
  int64_t sequences = 0;
  int64_t single_rows = 0;
  int64_t logit_rows = 0;
  int64_t table_width = 0;  // pages
  int64_t candidates = 0;   // draws pick among the ids below this; 0 makes no draws
  bool greedy = true;
  bool changes_logits = false;
  bool logprobs = false;
  bool top_logprobs = false;
  bool window_table = false;
  bool states = false;

  auto operator<=>(const StepShape&) const = default;
};

/// The table's width grows in powers of two up to `max_pages`: few shapes, and little to upload for a short sequence.
int64_t table_width(int64_t pages, int64_t max_pages);
/// All but `states`.
StepShape shape_of(std::span<const Segment> segments, const Draws& draws, int64_t max_pages);

/// Where each array of a step's metadata lies in one buffer of 32-bit words.
class StepLayout {
 public:
  explicit StepLayout(const StepShape& shape);

  [[nodiscard]] int64_t bytes() const { return words_ * 4; }
  void pack(std::span<const Segment> segments, const Draws& draws, std::vector<int32_t>& words) const;

  /// Views of a copy of those words on the device. `earlier`, `caches` and `states` are left to the caller.
  [[nodiscard]] Step step(std::byte* metadata) const;
  /// Absent if the step is greedy.
  [[nodiscard]] Tensor sample_settings(std::byte* metadata) const;
  [[nodiscard]] Tensor change_starts(std::byte* metadata) const;

 private:
  int64_t place(int64_t words);

  StepShape shape_;
  int64_t words_ = 0;
  int64_t ids_ = place(shape_.rows);
  int64_t positions_ = place(shape_.rows);
  int64_t starts_ = place(shape_.sequences + 1);
  int64_t logit_rows_ = place(shape_.logit_rows);
  int64_t settings_ = place(shape_.greedy ? 0 : shape_.logit_rows * kSampleSettingsWords);
  int64_t change_starts_ = place(shape_.changes_logits ? shape_.logit_rows + 1 : 0);
  int64_t state_slots_ = place(shape_.states ? shape_.sequences * 2 : 0);
  int64_t page_table_ = place(shape_.sequences * shape_.table_width);
  int64_t window_table_ = shape_.window_table ? place(shape_.sequences * shape_.table_width) : page_table_;
};

}  // namespace bitmill
