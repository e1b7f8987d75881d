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

int32_t position_of(const Segment& segment, int64_t row, int64_t axis = 0) {
  const int64_t slot = segment.first_slot + row;
  return segment.text != nullptr ? segment.text->position(slot, axis) : static_cast<int32_t>(slot);
}

std::span<const float> embedding_of(const Segment& segment, int64_t row) {
  return segment.text != nullptr ? segment.text->embedding(segment.first_slot + row) : std::span<const float>();
}

/// For the last segment that the shape has counted. Deferred embeddings are computed here, before the step is emitted.
void add_embedded_row(const Segment& segment, int64_t row, StepShape& shape) {
  const int64_t slot = segment.first_slot + row;
  if (row == 0 || segment.text->span_around(slot).first == slot) {
    shape.spans.push_back({shape.sequences - 1, shape.rows - std::ssize(segment.tokens) + row});
  }
  ++shape.spans.back().count;
  ++shape.embedded_rows;
  for (int64_t axis = 1; axis < kPositionAxes; ++axis) {
    shape.rotary_axes |= position_of(segment, row, axis) != position_of(segment, row);
  }
}

/// The ops count the rows from the last one back.
void pack_state_slots(const Segment& segment, std::span<int32_t> slots) {
  std::ranges::fill(slots, -1);
  slots[0] = segment.state_slots[0];
  std::ranges::reverse_copy(segment.guess_states, slots.begin() + 1);
  slots[1 + segment.guess_states.size()] = segment.state_slots[1];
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
    shape.token_types |= segment.second_text > 0;
    shape.window_table |= !segment.window_pages.empty();
    shape.guess_states = std::max<int64_t>(shape.guess_states, std::ssize(segment.guess_states));
    pages = std::max<int64_t>(pages, std::ssize(segment.pages));
    for (int64_t i = 0; i < std::ssize(segment.tokens); ++i) {
      if (!embedding_of(segment, i).empty()) add_embedded_row(segment, i, shape);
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
      if (segment.second_text > 0) base[token_types_ + row] = i >= segment.second_text ? 1 : 0;
      for (int64_t axis = 0; axis < axes_; ++axis)
        base[positions_ + axis * shape_.rows + row] = position_of(segment, i, axis);
      if (shape_.embedded_rows == 0) continue;
      const std::span<const float> vector = embedding_of(segment, i);
      if (!vector.empty()) std::memcpy(base + inputs_ + embedded * input_width_, vector.data(), vector.size_bytes());
      base[input_rows_ + row] = vector.empty() ? static_cast<int32_t>(shape_.embedded_rows + row) : embedded++;
    }
    std::ranges::copy(segment.pages, base + page_table_ + s * shape_.table_width);
    std::ranges::copy(segment.window_pages, base + window_table_ + s * shape_.table_width);
    if (shape_.states)
      pack_state_slots(
          segment, {base + state_slots_ + s * (2 + shape_.guess_states), 2 + static_cast<size_t>(shape_.guess_states)});
    std::iota(base + logit_rows_ + draw, base + logit_rows_ + draw + segment.logit_rows,
              static_cast<int32_t>(row - (segment.logits_first ? std::ssize(segment.tokens) : segment.logit_rows)));
    if (shape_.adapters) {
      const int32_t adapter = segment.text != nullptr ? segment.text->adapter() : 0;
      std::fill(base + adapters_ + base[starts_ + s], base + adapters_ + row, adapter);
      std::fill_n(base + logit_adapters_ + draw, segment.logit_rows, adapter);
    }
    draw += segment.logit_rows;
    base[starts_ + s + 1] = row;
  }
  for (size_t i = 0; i < shape_.spans.size(); ++i)
    base[span_starts_ + 2 * i + 1] = static_cast<int32_t>(shape_.spans[i].count);
  if (shape_.drawing == Drawing::sampled) std::memcpy(base + settings_, settings.data(), settings.size_bytes());
}

Step StepLayout::step(std::byte* metadata) const {
  const auto batch = [&](int64_t table) {
    return Batch{.positions = words_at(metadata, slots_, 1, shape_.rows),
                 .starts = words_at(metadata, starts_, 1, shape_.sequences + 1),
                 .page_table = words_at(metadata, table, shape_.sequences, shape_.table_width),
                 .single_rows = shape_.single_rows,
                 .state_slots = shape_.states
                                    ? words_at(metadata, state_slots_, shape_.sequences, 2 + shape_.guess_states)
                                    : Tensor{},
                 .rotary_positions = axes_ > 0 ? words_at(metadata, positions_, axes_, shape_.rows) : Tensor{}};
  };
  Step step{.ids = words_at(metadata, ids_, 1, shape_.rows),
            .batch = batch(page_table_),
            .window_batch = batch(window_table_),
            .logit_rows = words_at(metadata, logit_rows_, 1, shape_.logit_rows)};
  if (shape_.token_types) step.token_types = words_at(metadata, token_types_, 1, shape_.rows);
  if (shape_.embedded_rows > 0) {
    step.inputs = words_at(metadata, inputs_, shape_.embedded_rows + shape_.rows, input_width_, DType::f32);
    step.input_rows = words_at(metadata, input_rows_, 1, shape_.rows);
  }
  for (int64_t input = 0; const auto& [sequence, first, count] : shape_.spans) {
    const Tensor starts = words_at(metadata, span_starts_ + 2 * std::ssize(step.spans), 1, 2);
    step.spans.push_back({sequence, first, step.inputs.row_range(input, count), starts});
    input += count;
  }
  if (shape_.adapters) {
    step.adapters = words_at(metadata, adapters_, 1, shape_.rows);
    step.logit_adapters = words_at(metadata, logit_adapters_, 1, shape_.logit_rows);
  }
  return step;
}

Tensor StepLayout::sample_settings(std::byte* metadata) const {
  if (shape_.drawing != Drawing::sampled) return {};
  return words_at(metadata, settings_, shape_.logit_rows, kSampleSettingsWords);
}

}  // namespace bitmill
