#include "selftest/cases/attention_case.h"

#include <algorithm>
#include <cmath>

#include "base/sizes.h"

namespace bitmill::selftest {
namespace {

constexpr int32_t kNoPage = -1;

/// A sequence's pages, and the rows that it has in one call.
struct Stretch {
  std::span<const int32_t> pages;
  int64_t first = 0;
  int64_t rows = 0;
};

/// Only the pages that the call may touch are in its table.
Batch make_batch(Rig& rig, const AttentionSpec& spec, std::span<const Stretch> stretches) {
  const size_t width = std::ranges::max(stretches, {}, [](const Stretch& s) { return s.pages.size(); }).pages.size();
  std::vector<int32_t> positions;
  std::vector<int32_t> starts{0};
  std::vector<int32_t> table(stretches.size() * width, kNoPage);
  for (size_t i = 0; i < stretches.size(); ++i) {
    const Stretch& s = stretches[i];
    for (int64_t row = 0; row < s.rows; ++row) positions.push_back(static_cast<int32_t>(s.first + row));
    starts.push_back(static_cast<int32_t>(positions.size()));
    const int64_t oldest = AttentionVariant{.window = spec.window}.first_key(s.first);
    for (int64_t page = oldest / kPageTokens; page < ceil_div(s.first + s.rows, kPageTokens); ++page) {
      table[i * width + page] = s.pages[page];
    }
  }
  const auto longer = std::ranges::find_if(stretches, [](const Stretch& s) { return s.rows > 1; });
  Batch batch{rig.ints(1, positions), rig.ints(1, starts), rig.ints(std::ssize(stretches), table),
              spec.hint ? longer - stretches.begin() : 0};
  if (spec.rotary_apart) {  // Neighbours share one, as an image's tokens do, and the first are negative.
    for (int32_t& position : positions) position = position / 3 * 5 - 20;
    const size_t rows = positions.size();
    for (size_t i = 0; spec.rotary_axes && i < 2 * rows; ++i)
      positions.push_back(positions[i] + static_cast<int32_t>(i % 7));
    batch.rotary_positions = rig.ints(spec.rotary_axes ? 3 : 1, positions);
  }
  return batch;
}

int64_t pages_of(const SequenceSpec& sequence) { return ceil_div(sequence.history + sequence.rows + 1, kPageTokens); }

/// The powers of two that a token's query, key and value are multiplied by.
std::array<float, 3> draw_exponents(Random& random, Magnitudes magnitudes) {
  switch (magnitudes) {
    case Magnitudes::ordinary: return {0, 0, 0};
    case Magnitudes::huge_values: return {0, 0, 50};
    case Magnitudes::tiny_values: return {0, 0, -50};
    case Magnitudes::huge_keys: return {-40, 40, 0};
    case Magnitudes::huge_queries: return {40, -40, 0};
    case Magnitudes::uneven: {
      const float key = random.uniform(12, 16);
      const float value = random.uniform(-40, 30);
      return {-16, key, value < -30 ? -INFINITY : value};
    }
  }
  broken_invariant("unknown magnitudes");
}

/// Each row is `q_width` of queries, then the keys and the values.
Tensor make_inputs(Rig& rig, const AttentionSpec& s, int64_t rows, int64_t q_width) {
  const std::array widths{q_width, s.kv_heads * s.head_dim, s.latent > 0 ? 0 : s.kv_heads * s.head_dim};
  std::vector<float> values = rig.random().normals(rows * (widths[0] + widths[1] + widths[2]), 1, 0);
  for (auto next = values.begin(); s.magnitudes != Magnitudes::ordinary && next != values.end();) {
    const std::array<float, 3> exponents = draw_exponents(rig.random(), s.magnitudes);
    for (const float* exponent = exponents.data(); const auto width : widths) {
      next = std::for_each_n(next, width, [factor = std::exp2(*exponent++)](float& v) { v *= factor; });
    }
  }
  return rig.floats(s.type, rows, values);
}

void store_history(Rig& rig, const AttentionSpec& s, Attention op, std::span<const Stretch> stretches) {
  op.batch = make_batch(rig, s, stretches);
  const Tensor kv = make_inputs(rig, s, op.batch.positions.cols, 0);
  op.k = kv.col_range(0, s.kv_heads * s.head_dim);
  if (s.latent == 0) op.v = kv.col_range(op.k.cols, op.k.cols);
  op.q_norm = {};
  rig.run(op);
}

/// Entries that no row may read are out of range.
KeyBlocks draw_blocks(Rig& rig, const AttentionSpec& s, std::span<const Stretch> stretches) {
  std::vector<int32_t> chosen;
  for (const Stretch& stretch : stretches) {
    for (int64_t position = stretch.first; position < stretch.first + stretch.rows; ++position) {
      const int64_t whole = (position + 1) / s.block_size;
      const std::vector<int32_t> order = whole > s.budget ? rig.random().permutation(whole) : std::vector(s.budget, -1);
      chosen.insert(chosen.end(), order.begin(), order.begin() + s.budget);
    }
  }
  return {rig.ints(std::ssize(chosen) / s.budget, chosen), s.block_size};
}

void attend(Rig& rig, const AttentionSpec& s, Attention op, std::span<const Stretch> stretches, const char* name) {
  op.batch = make_batch(rig, s, stretches);
  const int64_t kv_width = s.kv_heads * s.head_dim;
  const int64_t q_width = s.group * (s.latent > 0 ? s.latent : kv_width);
  const Tensor qkv = make_inputs(rig, s, op.batch.positions.cols, q_width);
  op.k = qkv.col_range(q_width, kv_width);
  if (s.latent == 0) op.v = qkv.col_range(q_width + kv_width, kv_width);
  if (s.separate) {
    rig.run(op);
    op.k = op.v = {};
  }
  op.q = qkv.col_range(0, q_width);
  if (s.latent > 0) {
    const float size = s.magnitudes == Magnitudes::huge_keys ? 0x1p-40F
                       : s.magnitudes == Magnitudes::uneven  ? 0x1p-16F
                                                             : 1;
    op.q_rotary = rig.normal(s.type, qkv.rows * s.group, 2 * s.pairs, size);
  }
  if (s.block_size > 0) op.variant.blocks = draw_blocks(rig, s, stretches);
  op.y = rig.output(s.type, qkv.rows, q_width);
  rig.run(op);
  rig.expect(name, op.y, attention_tolerance(s.kv));
}

void run_life(Rig& rig, const AttentionSpec& s) {
  rig.place(s.placement);
  int64_t page_count = 2;  // never written
  for (const SequenceSpec& sequence : s.sequences) page_count += pages_of(sequence);
  const std::vector<int32_t> shuffled = rig.random().permutation(page_count);

  std::vector<Stretch> history;
  std::vector<Stretch> step;
  std::vector<Stretch> next;
  std::span<const int32_t> unused = shuffled;
  for (const SequenceSpec& sequence : s.sequences) {
    const auto pages = unused.first(pages_of(sequence));
    unused = unused.subspan(pages.size());
    if (sequence.history > 0) history.push_back({pages, 0, sequence.history});
    step.push_back({pages, sequence.history, sequence.rows});
    next.push_back({pages, sequence.history + sequence.rows, 1});
  }

  // Scores with a deviation of 1.5 let single keys matter, and reach well into the cap.
  Attention op{.cache = rig.cache(page_count, {s.kv_heads, s.head_dim, s.kv, s.latent}),
               .scale = 1.5F / std::sqrt(static_cast<float>(s.head_dim)),
               .variant = {s.causal, s.window, s.soft_cap ? 3.0F : 0.0F}};
  if (s.sinks) op.variant.sinks = rig.normal(DType::f32, 1, s.kv_heads * s.group, 3, 4);
  op.variant.two_sided = s.two_sided;
  if (s.bias_reach > 0) op.variant.relative_bias = rig.normal(DType::f32, s.kv_heads * s.group, 2 * s.bias_reach + 1);
  if (s.norms && s.latent == 0) op.q_norm = rig.rms_scale(s.head_dim);
  if (s.norms) op.k_norm = rig.rms_scale(op.cache.layout.value_dim());
  if (s.pairs > 0) op.rotation = rig.rotation(s.pairs, s.adjacent, 2 * s.pairs < s.head_dim ? 1.1F : 1);
  if (s.rotary_axes) {
    std::vector<int32_t> axes = rig.random().permutation(s.pairs);
    for (int32_t& axis : axes) axis = axis % 5 - 1;  // two are out of range
    op.rotary_axes = rig.ints(1, axes);
  }
  if (!history.empty()) store_history(rig, s, op, history);
  attend(rig, s, op, step, "y");
  attend(rig, s, op, next, "next y");
}

std::string name_of(const AttentionSpec& s) {
  constexpr std::array kMagnitudes{"", "huge_v/", "tiny_v/", "huge_k/", "huge_q/", "uneven/"};
  const auto singles = std::ranges::count(s.sequences, 1, &SequenceSpec::rows);
  const char* mode = singles == std::ssize(s.sequences) ? "decode" : singles == 0 ? "prefill" : "mixed";
  const SequenceSpec& last = s.sequences.back();
  return fmt::format("attention/{}/s{}/at{}/m{}/h{}x{}/d{}/{}/", mode, s.sequences.size(), last.history, last.rows,
                     s.kv_heads, s.group, s.head_dim, bitmill::name_of(s.type)) +
         tag("latent", s.latent) + tag("sparse", s.block_size) + tag("budget", s.budget) +
         tag(s.kv == KvType::int8, "int8") + tag(!s.causal, "bidirectional") + tag("window", s.window) +
         tag(s.soft_cap, "cap") + tag(s.sinks, "sinks") + tag(s.two_sided, "two_sided") + tag("bias", s.bias_reach) +
         tag(s.norms, "norms") + tag("rope", s.pairs) + tag(s.adjacent, "adjacent") + tag(s.rotary_apart, "apart") +
         tag(s.rotary_axes, "axes") + tag(s.separate, "separate") + tag(!s.hint, "unhinted") +
         kMagnitudes.at(static_cast<size_t>(s.magnitudes)) + tag(s.placement);
}

}  // namespace

Case attention_case(const AttentionSpec& spec) {
  int64_t work = 0;
  for (const SequenceSpec& s : spec.sequences) {
    const int64_t keys = s.history + s.rows;
    work += 2 * spec.kv_heads * spec.head_dim * keys * ((s.rows + 1) * spec.group + 2 * kWorkPerValue);
  }
  return {name_of(spec), cost_of(work), [spec](Rig& rig) { run_life(rig, spec); }};
}

}  // namespace bitmill::selftest
