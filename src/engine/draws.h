// How each row of a step's logits becomes a token, and what comes back of it.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <vector>

#include "engine/request.h"
#include "ops/device.h"

namespace bitmill {

/// Where a step leaves its results, in words: each row's token, each row's `Sample::not_finite`, a draft head's
/// guesses, how many of each sequence's were right, and then for each row its logprobs and their ids.
struct ResultLayout {
  static constexpr int64_t kLogprobWords = 1 + 2 * kMaxTopLogprobs;

  int64_t capacity = 0;  // rows

  [[nodiscard]] int64_t logprobs(int64_t row) const { return 4 * capacity + row * kLogprobWords; }
  [[nodiscard]] int64_t bytes(int64_t logprob_rows) const { return logprobs(logprob_rows) * size_of(DType::i32); }
  /// What a step's ids may stand for; see `Embed`.
  [[nodiscard]] Tensor earlier(std::byte* results) const { return {results, DType::i32, 1, 3 * capacity}; }
  static int32_t id_of_draw(int64_t row) { return static_cast<int32_t>(-1 - row); }
  [[nodiscard]] int32_t id_of_guess(int64_t guess) const { return id_of_draw(2 * capacity + guess); }
  /// Every sequence's first, then their second...
  [[nodiscard]] Tensor guesses(std::byte* results, int64_t each, int64_t sequences) const;
  [[nodiscard]] Tensor accepted(std::byte* results) const;
  /// Without settings or mask.
  [[nodiscard]] Sample sample(const Tensor& logits, std::byte* results) const;
};

/// The host's copy of those results.
class StepResult {
 public:
  StepResult(std::span<const std::byte> bytes, ResultLayout layout, int64_t top)
      : bytes_(bytes), layout_(layout), top_(top) {}

  [[nodiscard]] int32_t token(int64_t row) const { return word<int32_t>(row); }
  [[nodiscard]] bool is_finite(int64_t row) const { return word<int32_t>(layout_.capacity + row) == 0; }
  [[nodiscard]] int32_t guess(int64_t index) const { return word<int32_t>(2 * layout_.capacity + index); }
  void read_logprobs(int64_t row, int64_t top, Drawn& drawn) const;

 private:
  template <class T>
  [[nodiscard]] T word(int64_t index) const {
    T value;
    std::memcpy(&value, bytes_.data() + index * sizeof(T), sizeof(T));
    return value;
  }

  std::span<const std::byte> bytes_;
  ResultLayout layout_;
  int64_t top_;
};

/// Built a row at a time. `change` and `mask` are of the row that was added last.
class Draws {
 public:
  int64_t candidates = 0;  // draws pick among the ids below this

  void clear();
  void add(const SampleSettings& settings, std::optional<int64_t> logprobs);
  /// Returns the row's own copy.
  std::span<LogitChange> change(std::span<const LogitChange> changes);
  /// All ones at first.
  std::span<uint32_t> mask();

  [[nodiscard]] std::span<const SampleSettings> settings() const { return settings_; }
  [[nodiscard]] bool is_greedy() const;
  [[nodiscard]] bool has_logprobs() const { return logprobs_.has_value(); }
  [[nodiscard]] int64_t top_logprobs() const;

  /// The operands of `ops`, for one upload.
  void pack(std::vector<int32_t>& words) const;
  /// `operands` is the device's copy of those words. `spare` is as large as the logits.
  [[nodiscard]] std::vector<Op> ops(const Tensor& logits, const Tensor& spare, std::byte* operands,
                                    const ResultLayout& layout, std::byte* results) const;

 private:
  std::vector<SampleSettings> settings_;
  std::vector<int32_t> change_starts_{0};
  std::vector<LogitChange> changes_;
  std::vector<uint32_t> masks_;      // up to the last row that has one
  std::optional<int64_t> logprobs_;  // the most that any row wants
};

}  // namespace bitmill
