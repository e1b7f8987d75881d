#include "engine/draws.h"

#include <algorithm>

#include "ops/ops.h"

namespace bitmill {
namespace {

Tensor words_at(std::byte* start, int64_t offset, int64_t rows, int64_t cols, DType type = DType::i32) {
  return {start + offset * size_of(type), type, rows, cols};
}

template <class T>
void append(std::vector<int32_t>& words, const std::vector<T>& items) {
  const size_t first = words.size();
  words.resize(first + items.size() * sizeof(T) / sizeof(int32_t));
  if (!items.empty()) std::memcpy(words.data() + first, items.data(), items.size() * sizeof(T));
}

}  // namespace

Sample ResultLayout::sample(const Tensor& logits, std::byte* results) const {
  return {.logits = logits,
          .tokens = words_at(results, 0, 1, logits.rows),
          .not_finite = words_at(results, capacity, 1, logits.rows)};
}

Tensor ResultLayout::guesses(std::byte* results, int64_t each, int64_t sequences) const {
  return words_at(results, 2 * capacity, each, sequences);
}

Tensor ResultLayout::accepted(std::byte* results) const { return words_at(results, 3 * capacity, 1, capacity); }

void StepResult::read_logprobs(int64_t row, int64_t top, Drawn& drawn) const {
  const int64_t first = layout_.logprobs(row);
  drawn.logprob = word<float>(first);
  for (int64_t i = 1; i <= std::min(top, top_); ++i) {
    drawn.top.push_back({word<int32_t>(first + kMaxTopLogprobs + i), word<float>(first + i)});
  }
}

void Draws::clear() {
  settings_.clear();
  change_starts_.resize(1);
  changes_.clear();
  masks_.clear();
  logprobs_.reset();
}

void Draws::add(const SampleSettings& settings, std::optional<int64_t> logprobs) {
  settings_.push_back(settings);
  change_starts_.push_back(change_starts_.back());
  logprobs_ = std::max(logprobs_, logprobs);
}

std::span<LogitChange> Draws::change(std::span<const LogitChange> changes) {
  changes_.insert(changes_.end(), changes.begin(), changes.end());
  change_starts_.back() = static_cast<int32_t>(changes_.size());
  return std::span(changes_).last(changes.size());
}

std::span<uint32_t> Draws::mask() {
  masks_.resize(settings_.size() * mask_words(candidates), UINT32_MAX);
  return std::span(masks_).last(mask_words(candidates));
}

bool Draws::is_greedy() const {
  return std::ranges::all_of(settings_, [](const SampleSettings& row) { return row.temperature == 0; });
}

int64_t Draws::top_logprobs() const { return std::min(logprobs_.value_or(0), candidates); }

void Draws::pack(std::vector<int32_t>& words) const {
  words.clear();
  append(words, settings_);
  append(words, change_starts_);
  append(words, changes_);
  append(words, masks_);
  if (!masks_.empty()) words.resize(words.size() - masks_.size() + settings_.size() * mask_words(candidates), -1);
}

std::vector<Op> Draws::ops(const Tensor& logits, const Tensor& spare, std::byte* operands, const ResultLayout& layout,
                           std::byte* results) const {
  int64_t taken = 0;
  const auto take = [&](int64_t rows, int64_t cols) {
    taken += rows * cols;
    return words_at(operands, taken - rows * cols, rows, cols);
  };
  const Tensor settings = take(logits.rows, kSampleSettingsWords);
  const Tensor starts = take(1, logits.rows + 1);
  const Tensor changes = take(std::ssize(changes_), kLogitChangeWords);

  std::vector<Op> ops;
  const bool copies = !changes_.empty() && has_logprobs();  // which are of the logits as they were
  const Tensor& changed = copies ? spare : logits;
  if (copies) ops.emplace_back(Elementwise{.a = logits, .y = changed});
  if (!changes_.empty()) ops.emplace_back(ChangeLogits{changed, starts, changes});
  Sample sample = layout.sample(changed.col_range(0, candidates), results);
  if (!is_greedy()) sample.settings = settings;
  if (!masks_.empty()) sample.mask = take(logits.rows, mask_words(candidates));
  ops.emplace_back(sample);
  if (!has_logprobs()) return ops;

  const auto rows = [&](DType type) {
    return words_at(results, layout.logprobs(0), logits.rows, ResultLayout::kLogprobWords, type);
  };
  const int64_t top = top_logprobs();
  ops.emplace_back(Logprobs{.logits = logits.col_range(0, candidates),
                            .tokens = sample.tokens,
                            .logprobs = rows(DType::f32).col_range(0, 1 + top),
                            .top = top > 0 ? rows(DType::i32).col_range(1 + kMaxTopLogprobs, top) : Tensor{}});
  return ops;
}

}  // namespace bitmill
