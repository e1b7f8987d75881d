// For a GPU the figures fit an H200's batches of 1 to 128 rows. A CPU's row costs what it does in a prompt on two
// cores; with more it is cheaper.
#include "engine/step_costs.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "models/draft_head.h"
#include "ops/ops.h"

namespace bitmill {
namespace {

constexpr double kHeadLaunches = 1.3;  // a head's kernels are short, and so take a GPU longer than their weights say
constexpr double kKeptState = 0.02;    // to store a recurrent network's state after a guess
constexpr double kWaitForHost = 0.1;

double dense_time(bool is_gpu, int64_t count) {
  const auto rows = static_cast<double>(count);
  return !is_gpu ? 1 + 0.3 * (rows - 1) : count > 1 ? 1.2 + rows / 50 : 1;
}

}  // namespace

// Each row of a network with experts brings more weights to read.
double StepCosts::step_time(int64_t batch, int64_t guesses) const {
  const double states = is_recurrent ? kKeptState * static_cast<double>(guesses) : 0;
  if (!has_experts) return dense_time(is_gpu, batch + guesses) + states;
  const auto rows = static_cast<double>(batch + guesses);
  return (is_gpu ? std::pow(rows, 0.6) : 1 + 0.6 * (rows - 1)) + states;
}

double StepCosts::fill_time(int64_t rows) const {
  return fill * (is_gpu ? kHeadLaunches : 1) * dense_time(is_gpu, rows);
}

double StepCosts::guess_time(int64_t batch, int64_t depth, bool common_only) const {
  const double passes =
      is_block ? dense_time(is_gpu, batch * (1 + depth)) : static_cast<double>(depth) * step_time(batch);
  return (common_only ? common_guess : guess) * (is_gpu ? kHeadLaunches : 1) * passes;
}

double StepCosts::head_time(int64_t batch, int64_t depth, bool common_only) const {
  return guess_time(batch, depth, common_only) + step_time(batch, batch * depth) - step_time(batch) +
         fill_time(batch * (1 + depth)) - fill_time(batch);
}

double StepCosts::wait_time() const { return is_gpu ? kWaitForHost : 0; }

double share_of_weights(const Network& network, std::span<const Op> ops, std::span<const Op> whole) {
  const DraftHead& head = *network.draft_head;
  std::map<const Weights*, int64_t> stored;
  for (const WeightStore* store : {&network.weights, &head.layer.weights, &head.common_output}) {
    const std::vector<WeightInfo> list = store->list();
    for (size_t i = 0; i < list.size(); ++i) stored[(*store)[WeightId{i}].weights] = list[i].bytes;
  }
  const auto read_by = [&](std::span<const Op> some) {
    double count = 0;
    double bytes = 0;
    for (const Op& op : some) {
      const auto* matmul = std::get_if<Matmul>(&op);
      if (matmul == nullptr) continue;
      const WeightShape& shape = matmul->w.weights->shape();
      const int64_t matrices = matmul->expert_ids ? matmul->expert_ids.cols : 1;
      count += static_cast<double>(matrices * shape.rows * shape.cols);
      bytes += static_cast<double>(matrices * stored.at(matmul->w.weights)) / static_cast<double>(shape.experts);
    }
    return std::pair{count, bytes};
  };
  const auto [count, bytes] = read_by(ops);
  const auto [whole_count, whole_bytes] = read_by(whole);
  return std::max(count / whole_count, bytes / whole_bytes);
}

}  // namespace bitmill
