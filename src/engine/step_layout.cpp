// Packs a step's metadata.
#include "engine/step_layout.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <utility>

#include "base/sizes.h"
#include "models/graph.h"

namespace bitmill {
namespace {

constexpr int64_t kNarrowestTable = 2048 / kPageTokens;

Tensor words_at(std::byte* metadata, int64_t offset, int64_t rows, int64_t cols, DType type = DType::i32) {
  return {metadata + offset * size_of(type), type, rows, cols};
}

int32_t position_of(const Segment& segment, int64_t row) {
  const int64_t slot = segment.first_slot + row;
  return segment.text != nullptr ? segment.text->position(slot) : static_cast<int32_t>(slot);
}

std::span<const float> embedding_of(const Segment& segment, int64_t row) {
  return segment.text != nullptr ? segment.text->embedding(segment.first_slot + row) : std::span<const float>();
}

}  // namespace

int64_t table_width(int64_t pages, int64_t max_pages) {
  return std::min(static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max(pages, kNarrowestTable))), max_pages);
}

StepShape shape_of(std::span<const Segment> segments, int64_t max_pages) {
  StepShape shape;
  int64_t pages = 0;
  for (const Segment& segment : segments) {
    shape.rows += std::ssize(segment.tokens);
    if (++shape.sequences == shape.rows) shape.single_rows = shape.rows;
    shape.logit_rows += segment.logit_rows;
    shape.window_table |= !segment.window_pages.empty();
    pages = std::max<int64_t>(pages, std::ssize(segment.pages));
    for (int64_t i = 0; i < std::ssize(segment.tokens); ++i) {
      shape.embedded_rows += embedding_of(segment, i).empty() ? 0 : 1;
      shape.rotary_positions |= position_of(segment, i) != segment.first_slot + i;
    }
  }
  shape.table_width = table_width(pages, max_pages);
  return shape;
}

// Each array starts on 16 bytes, so that a kernel may load four entries at once.
int64_t StepLayout::place(int64_t words) { return std::exchange(words_, words_ + round_up(words, 4)); }

void StepLayout::pack(std::span<const Segment> segments, std::span<const SampleSettings> settings,
                      std::vector<int32_t>& words) const {
  words.assign(words_, 0);
  int32_t* const base = words.data();
  int32_t row = 0;
  int32_t embedded = 0;
  int64_t draw = 0;
  for (int64_t s = 0; s < shape_.sequences; ++s) {
    const Segment& segment = segments[s];
    for (int64_t i = 0; i < std::ssize(segment.tokens); ++i, ++row) {
      base[ids_ + row] = segment.tokens[i];
      base[slots_ + row] = static_cast<int32_t>(segment.first_slot + i);
      if (shape_.rotary_positions) base[positions_ + row] = position_of(segment, i);
      if (shape_.embedded_rows == 0) continue;
      const std::span<const float> vector = embedding_of(segment, i);
      if (!vector.empty()) std::memcpy(base + inputs_ + embedded * hidden_, vector.data(), vector.size_bytes());
      base[input_rows_ + row] = vector.empty() ? static_cast<int32_t>(shape_.embedded_rows + row) : embedded++;
    }
    std::ranges::copy(segment.pages, base + page_table_ + s * shape_.table_width);
    std::ranges::copy(segment.window_pages, base + window_table_ + s * shape_.table_width);
    if (shape_.states) std::ranges::copy(segment.state_slots, base + state_slots_ + s * 2);
    std::iota(base + logit_rows_ + draw, base + logit_rows_ + draw + segment.logit_rows,
              static_cast<int32_t>(row - segment.logit_rows));
    draw += segment.logit_rows;
    base[starts_ + s + 1] = row;
  }
  if (shape_.drawing == Drawing::sampled) std::memcpy(base + settings_, settings.data(), settings.size_bytes());
}

Step StepLayout::step(std::byte* metadata) const {
  const auto batch = [&](int64_t table) {
    return Batch{
        .positions = words_at(metadata, slots_, 1, shape_.rows),
        .starts = words_at(metadata, starts_, 1, shape_.sequences + 1),
        .page_table = words_at(metadata, table, shape_.sequences, shape_.table_width),
        .single_rows = shape_.single_rows,
        .state_slots = shape_.states ? words_at(metadata, state_slots_, shape_.sequences, 2) : Tensor{},
        .rotary_positions = shape_.rotary_positions ? words_at(metadata, positions_, 1, shape_.rows) : Tensor{}};
  };
  Step step{.ids = words_at(metadata, ids_, 1, shape_.rows),
            .batch = batch(page_table_),
            .window_batch = batch(window_table_),
            .logit_rows = words_at(metadata, logit_rows_, 1, shape_.logit_rows)};
  if (shape_.embedded_rows > 0) {
    step.inputs = words_at(metadata, inputs_, shape_.embedded_rows + shape_.rows, hidden_, DType::f32);
    step.input_rows = words_at(metadata, input_rows_, 1, shape_.rows);
  }
  return step;
}

Tensor StepLayout::sample_settings(std::byte* metadata) const {
  if (shape_.drawing != Drawing::sampled) return {};
  return words_at(metadata, settings_, shape_.logit_rows, kSampleSettingsWords);
}

}  // namespace bitmill
