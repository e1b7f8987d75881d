// Loads a block into each lane, encodes them side by side, and stores them. See prelude.h.
#pragma once

#include "quant/lanes/emphasis.h"
#include "quant/lanes/fit.h"

/// Fits a line to each group, takes the outer scales from the largest, and then picks for each group the storable scale
/// and min of least error.
template <class Codes, bool Emphasized>
class BlockLanes {
 public:
  explicit BlockLanes(const BlockPlan& plan)
      : codes_(plan.code.levels), plan_(plan), format_(plan.format), groups_(format_.block / format_.group) {}

  bool encode(const BlockRun& run) {
    for (int64_t first = 0; first < run.count; first += kLanes) {
      const auto count = static_cast<int>(std::min<int64_t>(kLanes, run.count - first));
      load(run, first, count);
      if constexpr (Emphasized) load_emphasis(run, first, count);
      for (int w = 0; w < plan_.first_word.back(); ++w) words_[w] = U{};
      for (int g = 0; g < groups_; ++g) lines_[g] = fit_line(group(g), codes_, plan_);
      const Line unit = {write_outer(plan_.outer_scale, plan_.scale, &Line::scale, 1),
                         write_outer(plan_.outer_min, plan_.min, &Line::offset, format_.min_sign)};
      for (int g = 0; g < groups_; ++g) write_group(g, unit);
      store(run.out, first, count);
    }
    return !any(faults_);
  }

 private:
  using Group = WeightGroup<Emphasized>;

  [[nodiscard]] Group group(int index) const {
    return {weights_ + index * format_.group, emphasis_ + index * format_.group, format_.group};
  }

  void load_emphasis(const BlockRun& run, int64_t first, int count) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const float* importance = run.importance_of(first + std::min(lane, count - 1), format_);
      for (int i = 0; i < format_.block; ++i) emphasis_[i][lane] = importance[i];
    }
    for (int i = 0; i < format_.block; i += format_.group) emphasize(weights_ + i, emphasis_ + i, format_.group);
  }

  /// Spare lanes repeat the last block.
  void load(const BlockRun& run, int64_t first, int count) {
    const Encoding encoding = run.encoding;
    const int words = encoding == Encoding::f32 ? format_.block : format_.block / 2;
    alignas(U) uint32_t turned[BlockPlan::kMaxBlock][kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const std::byte* block = run.weights + (first + std::min(lane, count - 1)) * words * 4;
#pragma GCC unroll 8
      for (int w = 0; w < words; ++w) std::memcpy(&turned[w][lane], block + 4 * w, 4);
    }
    I faults{};
    F* next = weights_;
    for (int w = 0; w < words; ++w) {
      U word;
      std::memcpy(&word, turned[w], sizeof word);
      faults |= not_finite(*next++ = widen(word, encoding));
      if (encoding != Encoding::f32) faults |= not_finite(*next++ = widen(word >> 16, encoding));
    }
    faults_ |= faults;
  }

  void store(const Streams& out, int64_t first, int count) const {
    for (int s = 0; s < kMaxStreams; ++s) {
      const int bytes = format_.block_bytes[s];
      const U* words = words_ + plan_.first_word[s];
      for (int lane = 0; lane < count && bytes > 0; ++lane) {
        std::byte* block = out[s] + (first + lane) * bytes;
        for (int w = 0; w < bytes / 4; ++w) {
          const uint32_t word = words[w][lane];
          std::memcpy(block + 4 * w, &word, 4);
        }
        for (int b = bytes / 4 * 4; b < bytes; ++b) block[b] = static_cast<std::byte>(words[b / 4][lane] >> b % 4 * 8);
      }
    }
  }

  [[gnu::always_inline]] void put(unsigned position, unsigned width, U bits) {
    bits &= static_cast<uint32_t>((uint64_t{1} << width) - 1);
    words_[position / 32] |= bits << position % 32;
    if (position % 32 + width > 32) words_[position / 32 + 1] |= bits >> (32 - position % 32);
  }

  /// Writes `bits_of(i)` for `count` elements from `first` on.
  template <class BitsOf>
  [[gnu::always_inline]] void write(const BlockPlan::Part& part, int first, int count, const BitsOf& bits_of) {
    const int low = part.low_width;
    const int high = part.high_width;
    const BlockPlan::Place* places = &part.places[first];
    for (int i = 0; i < count; ++i) {
      const U bits = bits_of(i);
      put(places[i].low, low, bits);
      if (high > 0) put(places[i].high, high, bits >> low);
    }
  }

  void write(const BlockPlan::Part& part, int index, const Level& level) {
    faults_ |= not_finite(level.value);
    write(part, index, 1, [&](int) { return level.bits; });
  }

  /// Returns what one unit of `inner` is then worth.
  F write_outer(const BlockPlan::Part& outer, const BlockPlan::Part& inner, F Line::* part, float sign) {
    if (outer.levels.is_listed()) return all(sign);  // absent
    F largest{};
    for (int g = 0; g < groups_; ++g)
      largest = magnitude(lines_[g].*part) > magnitude(largest) ? lines_[g].*part : largest;
    const Level level = Candidates(outer.levels, sign * largest / inner.levels.extreme()).at[0];
    write(outer, 0, level);
    return sign * level.value;
  }

  void write_group(int index, const Line& unit) {
    const Candidates scales(plan_.scale.levels, lines_[index].scale * inverse_of(unit.scale));
    const Candidates mins(plan_.min.levels, lines_[index].offset * inverse_of(unit.offset));
    const Group weights = group(index);
    Level scale = scales.at[scales.count - 1];
    Level least_min = mins.at[mins.count - 1];
    F least = all(kInfinity);
    for (int i = 0, pairs = scales.count * mins.count; pairs > 1 && i < pairs; ++i) {
      const Level& s = scales.at[i / mins.count];
      const Level& m = mins.at[i % mins.count];
      const F error = line_error(weights, codes_, {unit.scale * s.value, unit.offset * m.value});
      const I better = error < least;
      least = better ? error : least;
      scale = {better ? s.value : scale.value, better ? s.bits : scale.bits};
      least_min = {better ? m.value : least_min.value, better ? m.bits : least_min.bits};
    }
    write(plan_.scale, index, scale);
    write(plan_.min, index, least_min);
    const F inverse = inverse_of(unit.scale * scale.value);
    const F offset = unit.offset * least_min.value;
    const Codes codes = codes_;  // a copy, which stays in registers across the stores
    write(plan_.code, index * weights.size, weights.size,
          [&](int i) { return codes.bits((weights.weights[i] - offset) * inverse); });
  }

  F weights_[BlockPlan::kMaxBlock];
  F emphasis_[BlockPlan::kMaxBlock];
  Line lines_[BlockPlan::kMaxGroups];
  U words_[BlockPlan::kMaxWords];
  I faults_{};
  Codes codes_;
  const BlockPlan& plan_;
  const Format& format_;
  int groups_;
};

/// From one float type to another. Here a lane is one weight.
template <class From, class To>
bool convert_floats(const BlockRun& run, Encoding target) {
  constexpr int kBatch = 32 * kLanes;
  I faults{};
  for (int64_t first = 0; first < run.count; first += kBatch) {
    const auto count = static_cast<size_t>(std::min<int64_t>(kBatch, run.count - first));
    From from[kBatch]{};
    alignas(U) uint32_t words[kBatch];
    To to[kBatch];
    std::memcpy(from, run.weights + first * sizeof(From), count * sizeof(From));
    for (int i = 0; i < kBatch; ++i) words[i] = from[i];
    for (int i = 0; i < kBatch; i += kLanes) {
      U bits;
      std::memcpy(&bits, words + i, sizeof bits);
      bits = narrow(widen(bits, run.encoding), target);
      faults |= not_finite(widen(bits, target));
      std::memcpy(words + i, &bits, sizeof bits);
    }
    for (int i = 0; i < kBatch; ++i) to[i] = static_cast<To>(words[i]);
    std::memcpy(run.out[0] + first * sizeof(To), to, count * sizeof(To));
  }
  return !any(faults);
}

template <class From>
bool convert_floats_from(const BlockRun& run, Encoding target) {
  return target == Encoding::f32 ? convert_floats<From, uint32_t>(run, target)
                                 : convert_floats<From, uint16_t>(run, target);
}

template <class Codes>
bool encode_codes(const BlockPlan& plan, const BlockRun& run) {
  return run.importance.empty() ? BlockLanes<Codes, false>(plan).encode(run)
                                : BlockLanes<Codes, true>(plan).encode(run);
}

inline bool encode_blocks(const BlockPlan& plan, const BlockRun& run) {
  if (plan.format.is_dense()) {
    const Encoding target = plan.format.code.encoding;
    return run.encoding == Encoding::f32 ? convert_floats_from<uint32_t>(run, target)
                                         : convert_floats_from<uint16_t>(run, target);
  }
  return plan.code.levels.is_uniform() ? encode_codes<Integers>(plan, run) : encode_codes<Table>(plan, run);
}
