#include "engine/head_step.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "engine/engine.h"
#include "models/draft_head.h"
#include "models/graph.h"

namespace bitmill {
namespace {

using Pass = DraftHead::Pass;

Tensor words_at(std::byte* start, int64_t offset, int64_t rows, int64_t cols) {
  return {start + offset * size_of(DType::i32), DType::i32, rows, cols};
}

StepShape pass_shape(StepShape shape) {
  shape.rows = shape.single_rows = shape.logit_rows = shape.sequences;
  shape.drawing = shape.head.sampled ? Drawing::sampled : Drawing::greedy;
  shape.window_table = shape.states = false;
  return shape;
}

/// Collects the rows of a `Patch` for some words on the host.
class Patches {
 public:
  Patches(std::span<int32_t> words, int64_t values) : words_(words), values_(values) {}

  [[nodiscard]] std::byte* start() const { return reinterpret_cast<std::byte*>(words_.data()); }
  [[nodiscard]] const std::vector<int32_t>& rows() const { return rows_; }

  /// `view` lies in the words. One of them is to be `value(packed, right)`, where `right` guesses were right.
  template <class Value>
  void add(const HeadSegment& segment, const Tensor& view, int64_t row, int64_t col, const Value& value) {
    const int32_t* word = static_cast<const int32_t*>(view.data) + row * view.stride + col;
    rows_.insert(rows_.end(), {static_cast<int32_t>(word - words_.data()), segment.index, *word});
    for (int32_t right = 1; right < values_; ++right) rows_.push_back(value(*word, std::min(right, segment.unsure)));
  }

  void shift(const HeadSegment& segment, const Tensor& view, int64_t col, int32_t by) {
    for (int64_t row = 0; view && row < view.rows; ++row) {
      add(segment, view, row, col, [by](int32_t packed, int32_t right) { return packed + by * right; });
    }
  }

  /// One row of a step, whose draw would be at `place` with no right guess. `settings` may be absent.
  void move_row(const HeadSegment& segment, const Step& step, const Tensor& settings, int64_t row, int64_t draw,
                int64_t place) {
    shift(segment, step.batch.positions, row, 1);
    shift(segment, step.batch.rotary_positions, row, 1);
    move_draw(segment, settings, draw, place);
  }

  void move_draw(const HeadSegment& segment, const Tensor& settings, int64_t draw, int64_t place) {
    for (int64_t i = 0; settings && i < kSampleSettingsWords; ++i) {
      add(segment, settings, draw, i, [&](int32_t, int32_t right) {
        return std::bit_cast<std::array<int32_t, kSampleSettingsWords>>(segment.sampling.at(place + right))[i];
      });
    }
  }

 private:
  std::span<int32_t> words_;
  int64_t values_;
  std::vector<int32_t> rows_;
};

}  // namespace

HeadShape Drafts::shape() const {
  HeadShape shape{rests ? HeadUse::rests : HeadUse::drafts, count, checked, common_only && count > 0,
                  assumes && checked};
  for (const HeadSegment& segment : segments) {
    shape.sampled |= count > 0 && segment.sampling.at(0).temperature > 0;
    if (checked) shape.end_tokens = std::max(shape.end_tokens, round_up<int64_t>(std::ssize(segment.end_tokens), 8));
  }
  return shape;
}

HeadStep::HeadStep(const Network& network, const StepShape& shape)
    : network_(&network),
      shape_(shape),
      pass_(pass_shape(shape), network.input_width()),
      is_block_(network.draft_head->block > 0) {}

int64_t HeadStep::place(int64_t words) { return std::exchange(words_, words_ + round_up(words, 4)); }

void HeadStep::pack(std::span<const Segment> segments, const Drafts& drafts, std::vector<int32_t>& words) const {
  words.assign(words_, -1);
  is_block_ ? pack_block(segments, drafts, words) : pack_chain(segments, drafts, words);
  for (int64_t s = 0; drafts.checked && s < shape_.sequences; ++s) {
    const HeadSegment& segment = drafts.segments[s];
    if (shape_.head.assumes) words[assumed_ + s] = segment.assumed;
    std::ranges::copy(segment.end_tokens, words.begin() + ends_ + s * shape_.head.end_tokens);
  }
}

// A block has the step's own rows. Row j + 1 guesses the token that the model's row j draws, with that row's noise.
void HeadStep::pack_block(std::span<const Segment> segments, const Drafts& drafts, std::vector<int32_t>& words) const {
  std::fill_n(words.begin() + ids_, shape_.rows, network_->draft_head->mask_token);
  for (int64_t s = 0, row = 0; s < shape_.sequences; row += std::ssize(segments[s++].tokens)) {
    words[ids_ + row] = segments[s].tokens[0];
    for (int64_t j = 0; j < drafts.count; ++j) {
      const int64_t guess = j * shape_.sequences + s;
      const SampleSettings settings = drafts.segments[s].sampling.at(segments[s].first_slot + 1 + j);
      words[sources_ + guess] = static_cast<int32_t>(row + 1 + j);
      std::memcpy(&words[passes_ + guess * kSampleSettingsWords], &settings, sizeof settings);
    }
  }
}

Tensor HeadStep::block_settings(std::byte* words) const {
  return shape_.head.sampled ? words_at(words, passes_, guesses_, kSampleSettingsWords) : Tensor();
}

// The head's row in slot t guesses the token in place t + 2. So pass j lies one slot before the step's row j, takes
// that row's token, and draws with that row's noise: where head and model agree on the odds, they draw alike.
void HeadStep::pack_chain(std::span<const Segment> segments, const Drafts& drafts, std::vector<int32_t>& words) const {
  int64_t row = 0;
  int64_t draws = 0;
  for (const Segment& segment : segments) {
    const int64_t end = segment.first_slot + std::ssize(segment.tokens);
    draws += segment.logit_rows;
    for (int64_t next = segment.first_slot + 1; next <= end; ++next) {
      words[ids_ + row++] =
          next < segment.text->size() ? segment.text->tokens()[next] : static_cast<int32_t>(end - next - draws);
    }
  }
  if (drafts.count == 0) return;

  std::vector<Segment> pass(segments.begin(), segments.end());
  std::vector<SampleSettings> settings(segments.size());
  std::vector<int32_t> pass_words;
  for (int64_t j = 0; j < drafts.count; ++j) {
    for (size_t s = 0; s < segments.size(); ++s) {
      pass[s].tokens = segments[s].tokens.subspan(j, 1);
      pass[s].first_slot = segments[s].first_slot - 1 + j;
      pass[s].window_pages = {};
      pass[s].logit_rows = 1;
      settings[s] = drafts.segments[s].sampling.at(pass[s].first_slot + 2);
    }
    pass_.pack(pass, settings, pass_words);
    std::ranges::copy(pass_words, words.begin() + pass_offset(j));
  }
  for (int64_t s = 0; s < shape_.sequences; ++s) words[sources_ + s] = drafts.segments[s].last_draw;
}

int64_t HeadStep::most_bytes() const {
  constexpr int64_t kPatchesOfRow = 8 + kSampleSettingsWords;  // with positions on every axis, its token and its state
  const int64_t rows = std::min(shape_.logit_rows, shape_.sequences * (1 + shape_.head.guesses));
  return bytes() + 2 * rows * kPatchesOfRow * (3 + kMaxDraftTokens) * size_of(DType::i32);
}

std::vector<Op> HeadStep::add_patches(std::span<const Segment> segments, const Drafts& drafts,
                                      std::span<int32_t> step_words, std::byte* metadata, const HeadMemory& memory,
                                      std::vector<int32_t>& words) const {
  int64_t values = 1;
  for (const HeadSegment& segment : drafts.segments) values = std::max<int64_t>(values, 1 + segment.unsure);
  if (values == 1) return {};
  Patches of_step(step_words, values);
  Patches of_head(words, values);
  const StepLayout layout(shape_, network_->input_width());
  const Step step = layout.step(of_step.start());
  const Tensor settings = layout.sample_settings(of_step.start());
  int64_t row = 0;
  int64_t draw = 0;
  for (int64_t s = 0; s < shape_.sequences; ++s) {
    const HeadSegment& own = drafts.segments[s];
    const int64_t rows = std::ssize(segments[s].tokens);
    const int64_t first_row = std::exchange(row, row + rows);
    const int64_t first_draw = std::exchange(draw, draw + segments[s].logit_rows);
    if (own.unsure == 0) continue;
    const int64_t place = segments[s].first_slot + 1;
    of_step.shift(own, step.ids, first_row, -1);
    for (int64_t i = 0; i < rows; ++i) of_step.move_row(own, step, settings, first_row + i, first_draw + i, place + i);
    if (shape_.states) {
      of_step.add(own, step.batch.state_slots, s, 0, [&](int32_t, int32_t right) { return own.states[right - 1]; });
    }
    if (is_block_) of_head.shift(own, words_at(of_head.start(), ids_, 1, shape_.rows), first_row, -1);
    for (int64_t j = 0; j < drafts.count; ++j) {
      if (is_block_) {
        of_head.move_draw(own, block_settings(of_head.start()), j * shape_.sequences + s, place + j);
        continue;
      }
      std::byte* const start = of_head.start() + pass_offset(j) * size_of(DType::i32);
      const Step pass = pass_.step(start);
      of_head.move_row(own, pass, pass_.sample_settings(start), s, s, place + j);
      if (j > 0) continue;
      of_head.shift(own, pass.ids, s, -1);
      of_head.shift(own, words_at(of_head.start(), sources_, 1, shape_.sequences), s, 1);
    }
  }

  std::vector<Op> ops;
  const auto append = [&](const Patches& patches, const Tensor& targets) {
    const Tensor rows =
        words_at(memory.words, std::ssize(words), std::ssize(patches.rows()) / (2 + values), 2 + values);
    if (rows.rows > 0) ops.emplace_back(Patch{rows, memory.layout.accepted(memory.results), targets});
    words.insert(words.end(), patches.rows().begin(), patches.rows().end());
  };
  append(of_step, words_at(metadata, 0, 1, std::ssize(step_words)));
  append(of_head, words_at(memory.words, 0, 1, words_));
  return ops;
}

int64_t HeadStep::emit_guesses(const Step& step, const HeadMemory& memory, std::byte* scratch,
                               std::vector<Op>& ops) const {
  if (shape_.head.guesses == 0) return 0;
  const DraftHead& head = *network_->draft_head;
  Graph graph(network_->weights, step, scratch);
  const Tensor features = graph.activation(is_block_ ? guesses_ : shape_.sequences, network_->hidden);
  const Tensor logits = graph.activation(features.rows, shape_.head.common_only ? head.common_tokens : network_->vocab);
  const Tensor candidates = logits.col_range(0, std::min(logits.cols, shape_.candidates));
  const Tensor guesses = memory.layout.guesses(memory.results, guesses_ / features.rows, features.rows);
  const Tensor sources = words_at(memory.words, sources_, 1, features.rows);
  scratch += graph.scratch_bytes();
  if (is_block_) {
    Step block = step;
    block.ids = words_at(memory.words, ids_, 1, shape_.rows);
    block.logit_rows = sources;
    const int64_t bytes = head.emit(*network_, std::move(block), Pass::read, features, logits, scratch, ops);
    ops.emplace_back(Sample{.logits = candidates, .tokens = guesses, .settings = block_settings(memory.words)});
    return graph.scratch_bytes() + bytes;
  }
  ops.emplace_back(GatherRows{memory.features, sources, features});
  int64_t bytes = 0;
  for (int64_t j = 0; j < guesses.rows; ++j) {
    std::byte* const start = memory.words + pass_offset(j) * size_of(DType::i32);
    Step pass = pass_.step(start);
    pass.earlier = step.earlier;
    pass.caches = step.caches;
    // The step before has written the first pass's row, in a page that others may share by now.
    bytes = head.emit(*network_, std::move(pass), j == 0 ? Pass::read : Pass::write_and_read, features, logits, scratch,
                      ops);
    ops.emplace_back(
        Sample{.logits = candidates, .tokens = guesses.row_range(j, 1), .settings = pass_.sample_settings(start)});
  }
  return graph.scratch_bytes() + bytes;
}

// Slots that were never written may hold NaN, which would spoil every later guess, or rows of another request.
void HeadStep::emit_rest(const Step& step, const HeadMemory& memory, std::byte* scratch, std::vector<Op>& ops) const {
  std::vector<Op> all;
  network_->draft_head->emit(*network_, step, Pass::write, memory.features.row_range(0, shape_.rows), {}, scratch, all);
  const Tensor zeros = memory.zeros.row_range(0, shape_.rows);
  for (const Op& op : all) {
    if (!std::holds_alternative<Attention>(op)) continue;
    Attention store = std::get<Attention>(op);
    store.q = store.q_rotary = store.y = {};
    store.k = zeros.col_range(0, store.k.cols);
    if (store.v) store.v = zeros.col_range(0, store.v.cols);
    ops.emplace_back(store);
  }
}

int64_t HeadStep::emit_after_draws(Step step, const Tensor& x, const Tensor& logits, const HeadMemory& memory,
                                   std::byte* scratch, std::vector<Op>& ops) const {
  if (shape_.head.use == HeadUse::rests) {
    emit_rest(step, memory, scratch, ops);
    return 0;
  }
  const DraftHead& head = *network_->draft_head;
  const bool gives_logits = shape_.head.use == HeadUse::logits;
  const Tensor kept = gives_logits || is_block_ ? Tensor() : memory.features.row_range(0, shape_.logit_rows);
  Graph graph(network_->weights, step, scratch);
  const Tensor features = kept.rows == x.rows ? kept
                          : head.taps.empty() ? x
                                              : graph.activation(x.rows, network_->hidden);
  ops.push_back(head.features_of(*network_, x, features));
  if (kept.rows > 0 && kept.rows < x.rows) ops.emplace_back(GatherRows{features, step.logit_rows, kept});

  if (shape_.head.checked) {
    const int64_t count = shape_.sequences;
    const HeadShape& own = shape_.head;
    ops.emplace_back(
        Accept{.draws = words_at(memory.results, 0, count, 1 + own.guesses).col_range(0, own.guesses),
               .guesses = memory.layout.guesses(memory.results, own.guesses, count),
               .ends = own.end_tokens > 0 ? words_at(memory.words, ends_, count, own.end_tokens) : Tensor(),
               .assumed = own.assumes ? words_at(memory.words, assumed_, 1, count) : Tensor(),
               .accepted = memory.layout.accepted(memory.results).col_range(0, count)});
  }
  step.ids = words_at(memory.words, ids_, 1, x.rows);
  int64_t bytes = 0;
  const auto emit = [&](Pass pass, const Tensor& rows) {
    bytes = std::max(bytes, head.emit(*network_, step, pass, rows, logits, scratch + graph.scratch_bytes(), ops));
  };
  if (gives_logits && is_block_) emit(Pass::read, graph.activation(logits.rows, network_->hidden));
  emit(gives_logits && !is_block_ ? Pass::write_and_read : Pass::write, features);
  return graph.scratch_bytes() + bytes;
}

}  // namespace bitmill
