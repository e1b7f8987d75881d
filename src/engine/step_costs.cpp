// Cheap rows fit an H200's batches of 1 to 128. Any other costs what it does in a prompt on two cores of a CPU, which
// errs on the safe side.
#include "engine/step_costs.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <vector>

#include "models/draft_head.h"
#include "ops/ops.h"

namespace bitmill {
namespace {

constexpr double kHeadLaunches = 1.3;  // a head's kernels are short, and so take a GPU longer than their weights say
constexpr double kKeptState = 0.02;    // to store a recurrent network's state after a guess
constexpr double kWaitForHost = 0.1;

double dense_time(bool has_cheap_rows, int64_t count) {
  const auto rows = static_cast<double>(count);
  return !has_cheap_rows ? 1 + 0.3 * (rows - 1) : count > 1 ? 1.2 + rows / 50 : 1;
}

}  // namespace

// Each row of a network with experts brings more weights to read.
double StepCosts::step_time(int64_t batch, int64_t guesses) const {
  const double states = is_recurrent ? kKeptState * static_cast<double>(guesses) : 0;
  if (!has_experts) return dense_time(has_cheap_rows, batch + guesses) + states;
  const auto rows = static_cast<double>(batch + guesses);
  return (has_cheap_rows ? std::pow(rows, 0.6) : 1 + 0.6 * (rows - 1)) + states;
}

double StepCosts::fill_time(int64_t rows) const {
  return fill * (is_gpu ? kHeadLaunches : 1) * dense_time(has_cheap_rows, rows);
}

double StepCosts::guess_time(int64_t batch, int64_t depth, bool common_only) const {
  const double passes =
      is_block ? dense_time(has_cheap_rows, batch * (1 + depth)) : static_cast<double>(depth) * step_time(batch);
  return (common_only ? common_guess : guess) * (is_gpu ? kHeadLaunches : 1) * passes;
}

double StepCosts::head_time(int64_t batch, int64_t depth, bool common_only) const {
  return guess_time(batch, depth, common_only) + step_time(batch, batch * depth) - step_time(batch) +
         fill_time(batch * (1 + depth)) - fill_time(batch);
}

double StepCosts::wait_time() const { return is_gpu ? kWaitForHost : 0; }

// Where a GPU leaves some weights to the CPU, those take most of the time. An integrated one has few units for the
// bandwidth of its memory.
StepCosts costs_of(const Device& device, const Network& network, std::span<const Op> ops) {
  StepCosts costs{.is_recurrent = !network.states.empty(), .is_gpu = device.is_asynchronous()};
  std::set<const Device*> multipliers;
  for (const Op& op : ops) {
    costs.has_experts |= std::holds_alternative<Route>(op);
    if (const auto* matmul = std::get_if<Matmul>(&op)) multipliers.insert(&matmul->w.weights->device());
  }
  costs.has_cheap_rows = costs.is_gpu && multipliers.size() == 1 && !device.memory().is_hosts;
  return costs;
}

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
