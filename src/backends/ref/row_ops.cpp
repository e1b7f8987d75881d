// The ops that work on one row at a time.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "backends/ref/ref_ops.h"
#include "backends/ref/rows.h"

namespace bitmill::ref {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Row load_scores(const Tensor& logits, int64_t row) {
  Row scores = load_row(logits, row);
  std::ranges::replace_if(scores, [](double score) { return std::isnan(score); }, -kInfinity);
  return scores;
}

/// The lowest score that passes all the filters.
double lowest_kept(Row scores, const SampleSettings& settings) {
  std::ranges::sort(scores, std::greater());
  const auto drop_below = [&](double lowest) { std::erase_if(scores, [=](double s) { return s < lowest; }); };
  if (settings.top_k > 0 && settings.top_k < std::ssize(scores)) drop_below(scores[settings.top_k - 1]);
  if (settings.top_p < 1) {
    Row shares = scores;
    softmax(shares);
    size_t last = 0;
    for (double sum = shares[0]; sum < settings.top_p && last + 1 < shares.size();) sum += shares[++last];
    drop_below(scores[last]);
  }
  if (settings.min_p > 0) drop_below(scores[0] + std::log(std::min<double>(settings.min_p, 1)));
  return scores.back();
}

/// Adds Gumbel noise to the kept scores and removes the others, so that the largest is a draw.
void perturb(Row& scores, const SampleSettings& settings) {
  for (double& score : scores) score /= settings.temperature;
  const double lowest = lowest_kept(scores, settings);
  for (uint32_t token = 0; token < scores.size(); ++token) {
    const double u = ((sample_hash(settings.seed_low, settings.seed_high, token) >> 9) + 0.5) * 0x1p-23;
    scores[token] = scores[token] < lowest ? -kInfinity : scores[token] - std::log(-std::log(u));
  }
}

/// Indices from the highest value down; among equals, the lowest first.
std::vector<int32_t> ranking(const Row& values) {
  std::vector<int32_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int32_t index) { return std::pair(-values[index], index); });
  return order;
}

/// The experts of the chosen groups, by score plus bias.
std::vector<int32_t> rank_by_score(const Route& op, Row scores) {
  const Row bias = load_row_or(op.choice_bias, 0, op.candidates(), 0);
  for (size_t i = 0; i < scores.size(); ++i) {
    scores[i] += bias[i];
    if (std::isnan(scores[i])) scores[i] = -kInfinity;
  }
  std::vector<int32_t> order = ranking(scores);
  if (op.groups == 1) return order;
  const int64_t size = op.candidates() / op.groups;
  Row best_two(op.groups);
  std::vector<int> counted(op.groups);
  for (const int32_t expert : order) {
    if (counted[expert / size]++ < 2) best_two[expert / size] += scores[expert];
  }
  std::vector<int32_t> groups = ranking(best_two);
  groups.resize(op.chosen_groups);
  std::erase_if(order, [&](int32_t expert) { return std::ranges::count(groups, expert / size) == 0; });
  return order;
}

}  // namespace

void execute(const GatherRows& op, Fault& fault) {
  for (int64_t i = 0; i < op.y.rows; ++i) {
    const int64_t id = int_at(op.ids, 0, i);
    store_row(op.y, i, fault.check(id, op.x.rows) ? load_row(op.x, id) : Row(op.y.cols));
  }
}

void execute(const Elementwise& op) {
  const int64_t cols = op.y.cols;
  for (int64_t i = 0; i < op.y.rows; ++i) {
    const Row a = load_row_or(op.a, i, cols, 0);
    const Row b = load_row_or(op.b, i, cols, 1);
    const Row c = load_row_or(op.c, i, cols, 0);
    Row y(cols);
    for (int64_t d = 0; d < cols; ++d) {
      y[d] = op.scale * activate(op.activation, op.input_scale * a[d / op.a_repeat]) * b[d] + c[d];
    }
    for (double& value : y) value = std::clamp<double>(value, op.lowest, op.highest);
    store_row(op.y, i, y);
  }
}

void execute(const Norm& op) {
  const int64_t cols = op.x.cols;
  const Row weight = load_row_or(op.weight, 0, cols, 1);
  const Row bias = load_row_or(op.bias, 0, cols, 0);
  const Row addend_scale = load_row_or(op.addend_scale, 0, cols, 1);
  for (int64_t i = 0; i < op.x.rows; ++i) {
    Row s = load_row(op.x, i);
    const Row addend = load_row_or(op.addend, i, cols, 0);
    for (int64_t d = 0; d < cols; ++d) s[d] += addend[d] * addend_scale[d];
    if (op.sum) store_row(op.sum, i, s);
    const double mean = op.centered ? std::accumulate(s.begin(), s.end(), 0.0) / static_cast<double>(cols) : 0;
    for (double& value : s) value -= mean;
    const double variance = std::inner_product(s.begin(), s.end(), s.begin(), 0.0) / static_cast<double>(cols);
    const double deviation = std::sqrt(variance + op.eps);
    for (int64_t d = 0; d < cols; ++d) s[d] = s[d] / deviation * weight[d] + bias[d];
    store_row(op.y, i, s);
  }
}

void execute(const Softmax& op) {
  for (int64_t i = 0; i < op.x.rows; ++i) {
    Row x = load_row(op.x, i);
    softmax(x);
    store_row(op.y, i, x);
  }
}

void execute(const Rope& op) {
  for (int64_t i = 0; i < op.x.rows; ++i) {
    Row x = load_row(op.x, i);
    for (int64_t first = 0; first < op.x.cols; first += op.head_dim) {
      rotate(std::span(x).subspan(first, op.head_dim), op.rotation,
             [&](int64_t) { return int_at(op.positions, 0, i); });
    }
    store_row(op.y, i, x);
  }
}

void execute(const Route& op) {
  for (int64_t t = 0; t < op.logits.rows; ++t) {
    Row scores = load_scores(op.logits, t);
    const double last = scores.back();
    scores.resize(op.candidates());
    std::vector<int32_t> order = ranking(scores);
    if (op.sigmoid) {
      for (double& score : scores) score = activate(Activation::sigmoid, score);
    } else {
      softmax(scores);
    }
    if (op.ranks_by_score()) order = rank_by_score(op, scores);
    Row mix(op.chosen());
    for (int64_t j = 0; j < op.chosen(); ++j) {
      int_at(op.ids, t, j) = order[j];
      mix[j] = scores[order[j]];
    }
    const double total = op.renormalize ? std::accumulate(mix.begin(), mix.end(), double{op.epsilon}) : 1;
    const Row scales = load_row_or(op.scales, 0, op.candidates(), 1);
    for (int64_t j = 0; j < op.chosen(); ++j) mix[j] = mix[j] / total * op.scale * scales[order[j]];
    if (op.has_shared()) {
      int_at(op.ids, t, op.chosen()) = op.shared_id;
      mix.push_back(op.shared_gated ? activate(Activation::sigmoid, last) : 1);
    }
    store_row(op.mix, t, mix);
  }
}

void execute(const Sample& op) {
  for_each_index(op.logits.rows, op.logits.cols * 20, [&](int64_t i) {
    SampleSettings settings;
    if (op.settings) std::memcpy(static_cast<void*>(&settings), &int_at(op.settings, i, 0), sizeof settings);
    Row scores = load_scores(op.logits, i);
    for (int64_t token = 0; op.mask && token < op.logits.cols; ++token) {
      if ((static_cast<uint32_t>(int_at(op.mask, i, token / 32)) >> token % 32 & 1U) == 0) scores[token] = -kInfinity;
    }
    if (op.not_finite) {
      const auto is_finite = [](double logit) { return std::isfinite(logit); };
      int_at(op.not_finite, 0, i) = std::ranges::all_of(load_row(op.logits, i), is_finite) ? 0 : 1;
    }
    if (settings.temperature > 0) perturb(scores, settings);
    int_at(op.tokens, 0, i) = static_cast<int32_t>(std::ranges::max_element(scores) - scores.begin());
  });
}

void execute(const ChangeLogits& op, Fault& fault) {
  const auto start = [&](int64_t i) {
    return std::min<int64_t>(static_cast<uint32_t>(int_at(op.starts, 0, i)), op.changes.rows);
  };
  for (int64_t i = 0; i < op.logits.rows; ++i) {
    Row logits = load_row(op.logits, i);
    for (int64_t j = start(i); j < start(i + 1); ++j) {
      LogitChange change;
      std::memcpy(static_cast<void*>(&change), &int_at(op.changes, j, 0), sizeof change);
      if (!fault.check(change.token, op.logits.cols)) continue;
      double& logit = logits[change.token];
      logit += change.bias;
      logit = (logit > 0 ? logit / change.penalty : logit * change.penalty) + change.addend;
    }
    store_row(op.logits, i, logits);
  }
}

void execute(const Logprobs& op, Fault& fault) {
  for (int64_t i = 0; i < op.logits.rows; ++i) {
    const Row logits = load_scores(op.logits, i);
    std::vector<int32_t> order(logits.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](int32_t token) { return std::pair(-logits[token], token); });
    double mass = 0;
    for (const double logit : logits) mass += std::exp(logit - logits[order[0]]);
    const double log_sum = logits[order[0]] + std::log(mass);
    const int32_t token = int_at(op.tokens, 0, i);
    Row logprobs{fault.check(token, op.logits.cols) ? logits[token] - log_sum : 0};
    for (int64_t j = 0; j + 1 < op.logprobs.cols; ++j) {
      int_at(op.top, i, j) = order[j];
      logprobs.push_back(logits[order[j]] - log_sum);
    }
    store_row(op.logprobs, i, logprobs);
  }
}

}  // namespace bitmill::ref
