// Packs a step's metadata.
#include "engine/step_layout.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <utility>

namespace bitmill {
namespace {

constexpr int64_t kNarrowestTable = 2048 / kPageTokens;

Tensor words_at(std::byte* metadata, int64_t offset, int64_t rows, int64_t cols) {
  return {metadata + offset * size_of(DType::i32), DType::i32, rows, cols};
}

}  // namespace

void Draws::add(const SampleSettings& row, std::span<const LogitChange> row_changes,
                std::optional<int64_t> row_logprobs) {
  settings.push_back(row);
  changes.insert(changes.end(), row_changes.begin(), row_changes.end());
  change_ends.push_back(static_cast<int32_t>(changes.size()));
  logprobs = std::max(logprobs, row_logprobs);
}

void Draws::clear() {
  settings.clear();
  change_ends.clear();
  changes.clear();
  logprobs.reset();
}

int64_t table_width(int64_t pages, int64_t max_pages) {
  return std::min(static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max(pages, kNarrowestTable))), max_pages);
}

StepShape shape_of(std::span<const Segment> segments, const Draws& draws, int64_t max_pages) {
  StepShape shape;
  int64_t pages = 0;
  for (const Segment& segment : segments) {
    shape.rows += std::ssize(segment.tokens);
    if (++shape.sequences == shape.rows) shape.single_rows = shape.rows;
    shape.logit_rows += segment.logit_rows;
    shape.window_table |= !segment.window_pages.empty();
    pages = std::max<int64_t>(pages, std::ssize(segment.pages));
  }
  shape.table_width = table_width(pages, max_pages);
  shape.candidates = shape.logit_rows > 0 ? draws.candidates : 0;
  shape.greedy = std::ranges::all_of(draws.settings, [](const SampleSettings& row) { return row.temperature == 0; });
  shape.changes_logits = !draws.changes.empty();
  shape.logprobs = draws.logprobs.has_value();
  shape.top_logprobs = draws.logprobs > 0;
  return shape;
}

StepLayout::StepLayout(const StepShape& shape) : shape_(shape) {}

// Each array starts on 16 bytes, so that a kernel may load four entries at once.
int64_t StepLayout::place(int64_t words) { return std::exchange(words_, words_ + round_up(words, 4)); }

void StepLayout::pack(std::span<const Segment> segments, const Draws& draws, std::vector<int32_t>& words) const {
  words.assign(words_, 0);
  int32_t* const base = words.data();
  int32_t row = 0;
  int64_t draw = 0;
  for (int64_t s = 0; s < shape_.sequences; ++s) {
    const Segment& segment = segments[s];
    const auto end = static_cast<int32_t>(row + std::ssize(segment.tokens));
    std::ranges::copy(segment.tokens, base + ids_ + row);
    std::iota(base + positions_ + row, base + positions_ + end, static_cast<int32_t>(segment.position));
    std::ranges::copy(segment.pages, base + page_table_ + s * shape_.table_width);
    std::ranges::copy(segment.window_pages, base + window_table_ + s * shape_.table_width);
    if (shape_.states) std::ranges::copy(segment.state_slots, base + state_slots_ + s * 2);
    for (row = static_cast<int32_t>(end - segment.logit_rows); row < end; ++row) base[logit_rows_ + draw++] = row;
    base[starts_ + s + 1] = end;
  }
  if (!shape_.greedy) std::memcpy(base + settings_, draws.settings.data(), draws.rows() * sizeof(SampleSettings));
  if (shape_.changes_logits) std::ranges::copy(draws.change_ends, base + change_starts_ + 1);
}

Step StepLayout::step(std::byte* metadata) const {
  const auto batch = [&](int64_t table) {
    return Batch{.positions = words_at(metadata, positions_, 1, shape_.rows),
                 .starts = words_at(metadata, starts_, 1, shape_.sequences + 1),
                 .page_table = words_at(metadata, table, shape_.sequences, shape_.table_width),
                 .single_rows = shape_.single_rows,
                 .state_slots = shape_.states ? words_at(metadata, state_slots_, shape_.sequences, 2) : Tensor{}};
  };
  return {.ids = words_at(metadata, ids_, 1, shape_.rows),
          .batch = batch(page_table_),
          .window_batch = batch(window_table_),
          .logit_rows = words_at(metadata, logit_rows_, 1, shape_.logit_rows)};
}

Tensor StepLayout::sample_settings(std::byte* metadata) const {
  return shape_.greedy ? Tensor{} : words_at(metadata, settings_, shape_.logit_rows, kSampleSettingsWords);
}

Tensor StepLayout::change_starts(std::byte* metadata) const {
  return words_at(metadata, change_starts_, 1, shape_.logit_rows + 1);
}

}  // namespace bitmill
