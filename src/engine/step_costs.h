// How long steps take, by a formula and not by a clock: which rows share a step decides the last bits of the logits,
// and a seed must give the same text from run to run.
#pragma once

#include <cstdint>
#include <span>

#include "models/network.h"

namespace bitmill {

/// All times are in steps of one row.
struct StepCosts {
  bool has_experts = false;
  bool is_recurrent = false;
  bool is_gpu = false;
  bool has_cheap_rows = false;  // a further row costs far less than the first
  // A draft head's work for one row, as `share_of_weights` gives it: to fill its cache, and for a pass that guesses.
  double fill = 0;
  double guess = 0;
  double common_guess = 0;
  bool is_block = false;  // see `DraftHead::block`

  /// Of the model, for a row of each of `batch` sequences and so many guesses in all.
  [[nodiscard]] double step_time(int64_t batch, int64_t guesses = 0) const;
  [[nodiscard]] double fill_time(int64_t rows) const;
  /// Of the head's passes for `depth` guesses a sequence.
  [[nodiscard]] double guess_time(int64_t batch, int64_t depth, bool common_only) const;
  /// What making and checking those adds to a step that fills the head's cache.
  [[nodiscard]] double head_time(int64_t batch, int64_t depth, bool common_only) const;
  /// For which the device is idle when the host must see a step's tokens before it queues the next.
  [[nodiscard]] double wait_time() const;
};

/// Without a head's, from the ops of a step.
StepCosts costs_of(const Device& device, const Network& network, std::span<const Op> ops);

/// The weights that `ops` read for one row, as a share of those that `whole` read. Few rows wait for bytes and many for
/// products, so it is the larger of the two shares. The network has a head, and all weights are loaded.
double share_of_weights(const Network& network, std::span<const Op> ops, std::span<const Op> whole);

}  // namespace bitmill
