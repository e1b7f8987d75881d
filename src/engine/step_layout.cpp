// Packs a step's metadata.
#include "engine/step_layout.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <utility>

namespace bitmill {
namespace {

constexpr size_t kNarrowestTable = 2048 / kPageTokens;

Tensor words_at(std::byte* metadata, int64_t offset, int64_t rows, int64_t cols) {
  return {metadata + offset * size_of(DType::i32), DType::i32, rows, cols};
}

void list_pages(const Ring& ring, std::span<int32_t> table) {
  for (; !table.empty(); table = table.subspan(std::min<size_t>(ring.pages, table.size()))) {
    std::iota(table.begin(), table.begin() + std::min<int64_t>(ring.pages, std::ssize(table)),
              static_cast<int32_t>(ring.first));
  }
}

}  // namespace

StepShape shape_of(std::span<const Segment> segments, int64_t max_pages, int64_t candidates) {
  StepShape shape;
  size_t pages = kNarrowestTable;
  for (const Segment& segment : segments) {
    shape.rows += std::ssize(segment.tokens);
    if (++shape.sequences == shape.rows) shape.single_rows = shape.rows;
    shape.logit_rows += segment.logit_rows;
    shape.greedy &= segment.logit_rows == 0 || segment.sampling.temperature == 0;
    shape.rings |= segment.ring.pages > 0;
    pages = std::max(pages, segment.pages.size());
  }
  shape.table_width = std::min(static_cast<int64_t>(std::bit_ceil(pages)), max_pages);
  shape.candidates = shape.logit_rows > 0 ? candidates : 0;
  return shape;
}

StepLayout::StepLayout(const StepShape& shape) : shape_(shape) {}

// Each array starts on 16 bytes, so that a kernel may load four entries at once.
int64_t StepLayout::place(int64_t words) { return std::exchange(words_, words_ + round_up(words, 4)); }

void StepLayout::pack(std::span<const Segment> segments, std::vector<int32_t>& words) const {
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
    if (shape_.rings) list_pages(segment.ring, {base + ring_table_ + s * shape_.table_width, segment.pages.size()});
    for (row = static_cast<int32_t>(end - segment.logit_rows); row < end; ++row, ++draw) {
      base[logit_rows_ + draw] = row;
      if (shape_.greedy) continue;
      std::memcpy(base + settings_ + draw * kSampleSettingsWords, &segment.sampling, sizeof(SampleSettings));
    }
    base[starts_ + s + 1] = end;
  }
}

Step StepLayout::step(std::byte* metadata) const {
  const auto batch = [&](int64_t table) {
    return Batch{.positions = words_at(metadata, positions_, 1, shape_.rows),
                 .starts = words_at(metadata, starts_, 1, shape_.sequences + 1),
                 .page_table = words_at(metadata, table, shape_.sequences, shape_.table_width),
                 .single_rows = shape_.single_rows};
  };
  return {.ids = words_at(metadata, ids_, 1, shape_.rows),
          .batch = batch(page_table_),
          .window_batch = batch(ring_table_),
          .logit_rows = words_at(metadata, logit_rows_, 1, shape_.logit_rows)};
}

Tensor StepLayout::sample_settings(std::byte* metadata) const {
  return shape_.greedy ? Tensor{} : words_at(metadata, settings_, shape_.logit_rows, kSampleSettingsWords);
}

}  // namespace bitmill
