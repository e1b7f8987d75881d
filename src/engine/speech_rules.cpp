#include "engine/speech_rules.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace bitmill {
namespace {

constexpr int32_t kLatestStart = 50;  // timestamps, so the first text starts within a second
constexpr float kNegligible = 20;     // below the highest logit: 50,000 such tokens weigh 1e-4 together

/// In lanes, which the compiler makes one vector of.
float highest_of(std::span<const float> values) {
  std::array<float, 8> lanes{};
  lanes.fill(-INFINITY);
  for (; values.size() >= lanes.size(); values = values.subspan(lanes.size())) {
    for (size_t i = 0; i < lanes.size(); ++i) lanes[i] = values[i] > lanes[i] ? values[i] : lanes[i];
  }
  for (const float value : values) lanes[0] = std::max(lanes[0], value);
  return std::ranges::max(lanes);
}

void ban(std::span<float> logits) { std::ranges::fill(logits, -INFINITY); }

void keep_timestamps_in_order(std::span<float> text, std::span<float> times, std::span<const int32_t> written,
                              int32_t first_timestamp) {
  if (written.empty()) {
    ban(text);
    return ban(times.subspan(std::min<size_t>(kLatestStart + 1, times.size())));
  }
  const auto is_time = [&](int32_t token) { return token >= first_timestamp; };
  const bool after_time = is_time(written.back());
  const bool closes = after_time && written.size() > 1 && !is_time(written[written.size() - 2]);
  if (after_time && !closes) return ban(times);
  if (closes) ban(text.first(text.size() - 1));  // the next stretch opens, perhaps at the same time, or all ends
  const int32_t latest = *std::find_if(written.rbegin(), written.rend(), is_time) - first_timestamp;
  ban(times.first(closes ? latest : latest + 1));
}

int32_t draw(std::span<const float> logits, float highest, float temperature, std::mt19937_64& random) {
  std::vector<double> totals;  // of the weights up to each token
  totals.reserve(logits.size());
  double total = 0;
  for (const float logit : logits) {
    const float scaled = (logit - highest) / temperature;
    if (scaled >= -kNegligible) total += std::exp(scaled);
    totals.push_back(total);
  }
  const double uniform = static_cast<double>(random() >> 12) * 0x1p-52;
  return static_cast<int32_t>(std::ranges::upper_bound(totals, uniform * total) - totals.begin());
}

}  // namespace

float log_sum_exp(std::span<const float> logits) {
  const float highest = highest_of(logits);
  float sum = 0;
  for (const float logit : logits) {
    if (logit > highest - kNegligible) sum += std::exp(logit - highest);
  }
  return highest + std::log(std::max(sum, 1.0F));
}

SpeechRules::Choice SpeechRules::choose(std::span<const float> logits, std::span<const int32_t> written,
                                        bool timestamps, float temperature, std::mt19937_64& random) const {
  std::vector<float> allowed(logits.begin(), timestamps ? logits.end() : logits.begin() + end + 1);
  for (const int32_t token : suppressed) allowed[token] = -INFINITY;
  if (written.empty()) {
    for (const int32_t token : suppressed_at_first) allowed[token] = -INFINITY;
  }
  if (timestamps) {
    const std::span<float> text = std::span(allowed).first(end + 1);
    const std::span<float> times = std::span(allowed).subspan(first_timestamp);
    ban(std::span(allowed).first(first_timestamp).subspan(end + 1));
    keep_timestamps_in_order(text, times, written, first_timestamp);
    if (log_sum_exp(times) > highest_of(text)) ban(text);  // its chance is spread over many neighbours
  }
  const float highest = highest_of(allowed);
  if (highest == -INFINITY) return {end, 0};
  const auto token = temperature > 0 ? draw(allowed, highest, temperature, random)
                                     : static_cast<int32_t>(std::ranges::find(allowed, highest) - allowed.begin());
  return {token, allowed[token] - log_sum_exp(allowed)};
}

}  // namespace bitmill
