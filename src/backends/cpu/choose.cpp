// The ops that choose: experts for a token, and the next token.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <span>

#include "backends/cpu/cpu_ops.h"

namespace bitmill::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

float ordered(float logit) { return std::isnan(logit) ? -kInfinity : logit; }

double sigmoid(double logit) { return 1 / (1 + std::exp(-logit)); }

/// An insertion sort that keeps the best. An index must be strictly better to pass one that was offered earlier.
class BestFew {
 public:
  explicit BestFew(int64_t count) : count_(count) {}

  void offer(int64_t index, double value) {
    int64_t place = std::min(offered_++, count_);
    for (; place > 0 && value > values_[place - 1]; --place) {
      values_[place] = values_[place - 1];
      indices_[place] = indices_[place - 1];
    }
    values_[place] = value;
    indices_[place] = static_cast<int32_t>(index);
  }

  [[nodiscard]] std::span<const int32_t> indices() const { return std::span(indices_).first(count_); }
  [[nodiscard]] double value(int64_t place) const { return values_[place]; }

 private:
  static constexpr size_t kPlaces = 32 + 1;  // the last takes what drops out
  int64_t count_;
  int64_t offered_ = 0;
  std::array<double, kPlaces> values_{};
  std::array<int32_t, kPlaces> indices_{};
};

BestFew choose_experts(const Route& op, std::span<const float> logits) {
  const auto rank = [&](int64_t expert) {
    if (!op.ranks_by_score()) return double{ordered(logits[expert])};
    return sigmoid(ordered(logits[expert])) + (op.choice_bias ? ordered(element<float>(op.choice_bias, 0, expert)) : 0);
  };
  const int64_t size = op.candidates() / op.groups;
  BestFew groups(op.groups > 1 ? op.chosen_groups : 1);
  for (int64_t group = 0; group < op.groups; ++group) {
    BestFew two(2);
    for (int64_t i = 0; op.groups > 1 && i < size; ++i) two.offer(i, rank(group * size + i));
    groups.offer(group, two.value(0) + two.value(1));
  }
  BestFew experts(op.chosen());
  for (int64_t group = 0; group < op.groups; ++group) {
    if (std::ranges::count(groups.indices(), group) == 0) continue;
    for (int64_t expert = group * size; expert < (group + 1) * size; ++expert) experts.offer(expert, rank(expert));
  }
  return experts;
}

void route(const Route& op, int64_t token) {
  const std::span<const float> logits(&element<float>(op.logits, token, 0), op.candidates());
  const std::span<float> mix(&element<float>(op.mix, token, 0), op.mix.cols);
  const BestFew best = choose_experts(op, logits);
  const std::span<const int32_t> ids = best.indices();
  std::ranges::copy(ids, &element<int32_t>(op.ids, token, 0));
  const auto weight = [&](double logit) { return op.sigmoid ? sigmoid(logit) : std::exp(logit - logits[ids[0]]); };
  double total = op.renormalize ? op.epsilon : op.sigmoid ? 1 : 0;
  if (op.renormalize) {
    for (const int32_t id : ids) total += weight(ordered(logits[id]));
  } else if (!op.sigmoid) {
    for (const float logit : logits) total += weight(ordered(logit));
  }
  for (size_t j = 0; j < ids.size(); ++j) {
    const float scale = op.scales ? element<float>(op.scales, 0, ids[j]) : 1;
    mix[j] = static_cast<float>(weight(ordered(logits[ids[j]])) / total * op.scale * scale);
  }
  if (!op.has_shared()) return;
  element<int32_t>(op.ids, token, op.chosen()) = op.shared_id;
  mix.back() =
      op.shared_gated ? static_cast<float>(sigmoid(ordered(element<float>(op.logits, token, op.candidates())))) : 1;
}

struct SampleScratch {
  float* scores;
  float* candidates;

  SampleScratch(Carver& carver, const Sample& op)
      : scores(carver.take<float>(op.settings || op.mask ? op.logits.cols : 0)),
        candidates(carver.take<float>(op.settings ? op.logits.cols : 0)) {}
};

// The noise of a draw spans less than 20, so a token this far below the best cannot win; nor can a million such tokens
// together move a sum of probabilities.
constexpr float kHopeless = -32;

/// Leaves the k highest scores that reach `floor` in `kept`, and returns how many there are.
size_t keep_highest(std::span<const float> scores, size_t k, float floor, float* kept) {
  size_t count = 0;
  for (const float score : scores) {
    if (!(score >= floor)) continue;
    kept[count++] = score;
    if (count >= 2 * k + 64) {
      std::nth_element(kept, kept + k - 1, kept + count, std::greater());
      floor = kept[k - 1];
      count = k;
    }
  }
  if (count > k) std::nth_element(kept, kept + k - 1, kept + count, std::greater());
  return std::min(count, k);
}

/// The lowest score among the fewest of `kept` whose share reaches `top_p`.
float nucleus_floor(std::span<float> kept, float best, float top_p) {
  double total = 0;
  for (const float score : kept) total += std::exp(score - best);
  // Tokens so unlikely that all of them together fit outside the nucleus need no sorting.
  const auto unlikely = static_cast<float>(std::log((1 - top_p) * total / static_cast<double>(kept.size())));
  const auto end =
      std::partition(kept.begin(), kept.end(), [&](float s) { return s - best >= std::min(unlikely, 0.F); });
  std::sort(kept.begin(), end, std::greater());
  double share = 0;
  for (auto score = kept.begin(); score != end; ++score) {
    share += std::exp(*score - best);
    if (share >= top_p * total) return *score;
  }
  return *(end - 1);
}

float lowest_kept(std::span<const float> scores, float best, const SampleSettings& settings, float* scratch) {
  float floor = best + kHopeless;
  if (settings.top_k > 0 || settings.top_p < 1) {
    const size_t k = settings.top_k > 0 ? settings.top_k : scores.size();
    std::span<float> kept(scratch, keep_highest(scores, k, floor, scratch));
    floor = std::ranges::min(kept);
    if (settings.top_p < 1) {
      // What ties with the last of the top k is kept too, and has its share.
      if (settings.top_k > 0) kept = {scratch, keep_highest(scores, scores.size(), floor, scratch)};
      floor = nucleus_floor(kept, best, settings.top_p);
    }
  }
  return settings.min_p > 0 ? std::max(floor, best + std::log(std::min(settings.min_p, 1.0F))) : floor;
}

void apply_mask(const uint32_t* mask, std::span<float> scores) {
  for (size_t first = 0; first < scores.size(); first += 32) {
    for (uint32_t banned = ~mask[first / 32]; banned != 0; banned &= banned - 1) {
      if (const size_t token = first + std::countr_zero(banned); token < scores.size()) scores[token] = -kInfinity;
    }
  }
}

int64_t sample(const Sample& op, int64_t row, const Kernels& kernels, const SampleScratch& scratch) {
  SampleSettings settings;
  if (op.settings) std::memcpy(static_cast<void*>(&settings), &element<int32_t>(op.settings, row, 0), sizeof settings);
  const bool draws = settings.temperature > 0;
  if (!draws && !op.mask) return kernels.argmax(row_of(op.logits, row), op.logits.cols);

  const std::span<float> scores(scratch.scores, op.logits.cols);
  kernels.convert(row_of(op.logits, row), {scores.data()}, op.logits.cols);
  if (op.mask) apply_mask(&element<uint32_t>(op.mask, row, 0), scores);
  const int64_t likeliest = kernels.argmax({scores.data()}, op.logits.cols);
  if (!draws) return likeliest;
  for (float& score : scores) score /= settings.temperature;
  const float best = scores[likeliest];
  if (!std::isfinite(best)) return likeliest;
  const float floor = lowest_kept(scores, best, settings, scratch.candidates);

  int64_t winner = likeliest;
  double highest = -kInfinity;
  for (int64_t token = 0; token < op.logits.cols; ++token) {
    if (!(scores[token] >= floor)) continue;
    const uint32_t hash = sample_hash<uint32_t>(settings.seed_low, settings.seed_high, token);
    const double u = ((hash >> 9) + 0.5) * 0x1p-23;
    // -log(u) is at least 1 - u, whose exponent bounds the noise without a logarithm.
    if (scores[token] - std::ilogb(1 - u) * 0.6931472 < highest) continue;
    const double draw = scores[token] - std::log(-std::log(u));
    if (draw > highest) {
      highest = draw;
      winner = token;
    }
  }
  return winner;
}

}  // namespace

void execute(const Route& op, Context& context) {
  context.for_each_row(op.logits.rows, 8 * op.logits.cols, [&](int64_t token, int /*thread*/) { route(op, token); });
}

ScratchSize scratch_size(const Sample& op) { return {.each_thread = measure<SampleScratch>(op)}; }

void execute(const Sample& op, Context& context) {
  context.for_each_row(op.logits.rows, op.logits.cols, [&](int64_t row, int thread) {
    const int64_t token = sample(op, row, context.kernels, context.carve_for_thread<SampleScratch>(thread, op));
    element<int32_t>(op.tokens, 0, row) = static_cast<int32_t>(token);
    if (!op.not_finite) return;
    element<int32_t>(op.not_finite, 0, row) =
        context.kernels.all_finite(row_of(op.logits, row), op.logits.cols) ? 0 : 1;
  });
}

}  // namespace bitmill::cpu
