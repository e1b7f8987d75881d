#include "models/adapters.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <memory>

#include "base/error.h"
#include "base/sizes.h"
#include "models/adapter_targets.h"
#include "models/builder.h"
#include "models/graph.h"

namespace bitmill {
namespace {

/// Neighbouring rows of a weight that come from one stored tensor, or from tensors that no adapter changes.
struct Stretch {
  AdaptedTensor* tensor = nullptr;
  std::vector<int64_t> rows;  // of that tensor
};

std::vector<Stretch> stretches_of(const WeightRecipe& recipe, std::vector<AdaptedTensor>& tensors) {
  std::vector<Stretch> stretches;
  for (const WeightPart& part : recipe.parts) {
    const std::byte* start = part.matrix.streams[0];
    const auto found = std::ranges::find_if(tensors, [&](const AdaptedTensor& tensor) {
      const Matrix& whole = tensor.matrix;
      return !std::less()(start, whole.streams[0]) && std::less()(start, whole.row_range(whole.rows, 0).streams[0]);
    });
    AdaptedTensor* tensor = found != tensors.end() ? &*found : nullptr;
    if (stretches.empty() || stretches.back().tensor != tensor) stretches.push_back({tensor});
    const int64_t first = tensor != nullptr ? (start - tensor->matrix.streams[0]) / part.matrix.row_bytes(0) : 0;
    for (int64_t row = 0; row < (part.transposed ? part.matrix.cols : part.matrix.rows); ++row) {
      stretches.back().rows.push_back(first + row);
    }
  }
  return stretches;
}

/// Copies one rank of an update. A's row is brought near 1 by a power of two, so that f16 holds it whatever its size.
void copy_rank(const LowRankUpdate& update, int64_t rank, const std::vector<int64_t>& rows, float* a, float* b) {
  const auto from = std::span(update.a).subspan(rank * update.inputs, update.inputs);
  const float largest = std::abs(std::ranges::max(from, {}, [](float value) { return std::abs(value); }));
  if (largest == 0) return;
  const int exponent = std::ilogb(largest);
  std::ranges::transform(from, a, [&](float value) { return std::ldexp(value, -exponent); });
  std::ranges::transform(rows, b,
                         [&](int64_t row) { return std::ldexp(update.b[row * update.rank + rank], exponent); });
}

/// Null if no adapter changes the weight.
std::shared_ptr<const Adaptation> adapt(WeightRecipe& recipe, std::vector<AdaptedTensor>& tensors, int64_t count,
                                        WeightStore& store) {
  if (recipe.experts > 1) return nullptr;
  const std::vector<Stretch> stretches = stretches_of(recipe, tensors);
  const WeightPart first_part = recipe.parts[0];
  const int64_t inputs = first_part.transposed ? first_part.matrix.rows : first_part.matrix.cols;
  Adaptation result{.gated = recipe.gated};
  int64_t parts = 0;
  for (const auto& [tensor, rows] : stretches) {
    if (tensor != nullptr) {
      if (tensor->updates.begin()->second.inputs != inputs || parts == kMaxLowRankParts) return nullptr;
      for (const auto& [adapter, update] : tensor->updates) result.rank = std::max(result.rank, update.rank);
      ++parts;
    }
    // Rows that are not adapted join a neighbour's part, with zeros for B.
    result.outputs += std::ssize(rows);
    result.part_ends[std::max<int64_t>(parts - 1, 0)] = static_cast<int32_t>(result.outputs);
  }
  if (parts == 0) return nullptr;
  result.rank = round_up(result.rank, kRankStep);
  result.reduced = parts * count * result.rank;

  const auto a = std::make_shared<std::vector<float>>(result.reduced * inputs);
  std::vector<float> b(count * result.rank * result.outputs);
  int64_t part = 0;
  int64_t first_output = 0;
  for (const auto& [tensor, rows] : stretches) {
    if (tensor != nullptr) {
      for (const auto& [adapter, update] : tensor->updates) {
        for (int64_t rank = 0; rank < update.rank; ++rank) {
          const int64_t slot = adapter * result.rank + rank;
          copy_rank(update, rank, rows, &(*a)[(part * count * result.rank + slot) * inputs],
                    &b[slot * result.outputs + first_output]);
        }
      }
      tensor->placed_rows += std::ssize(rows);
      ++part;
    }
    first_output += std::ssize(rows);
  }
  const Format* f32 = find_format("F32");
  const Matrix reduction{f32, result.reduced, inputs, {reinterpret_cast<const std::byte*>(a->data())}};
  recipe.parts.push_back({reduction, first_part.format == f32 ? f32 : find_format("F16")});
  recipe.gated = false;
  recipe.storage = a;
  result.expansion = store.add(b);
  return std::make_shared<const Adaptation>(result);
}

}  // namespace

void apply_adapters(Builder& model, std::span<const Adapter> adapters) {
  std::vector<AdaptedTensor> tensors = find_adapted_tensors(model, adapters);
  WeightStore& store = model.network().weights;
  store.adapt([&](WeightRecipe& recipe) { return adapt(recipe, tensors, std::ssize(adapters), store); });
  for (const AdaptedTensor& tensor : tensors) {
    const auto& [adapter, update] = *tensor.updates.begin();
    if (tensor.placed_rows == update.outputs) continue;
    fail(ErrorKind::unsupported, "{}: an adapter cannot change {}; merge it into its model", adapters[adapter].source,
         tensor.name);
  }
  model.network().adapters = std::ssize(adapters);
}

void emit_adapted(Graph& graph, const Matmul& op, const Adaptation& adaptation) {
  if (op.clamp) fail(ErrorKind::unsupported, "an adapter cannot change a clamped gate; merge it into its model");
  const Step& step = graph.step();
  const int64_t rows = op.x.rows;
  const Tensor all = graph.activation(rows, adaptation.outputs + adaptation.reduced);
  const Tensor y = op.expert_mix ? graph.activation(rows, op.y.cols) : op.y;  // a shared expert has a weight by row
  graph.add_as_it_is(Matmul{.x = op.x, .w = op.w, .y = all, .norm = op.norm, .batch_invariant = step.batch_invariant});
  graph.add(LowRank{.sums = all.col_range(0, adaptation.outputs),
                    .reduced = all.col_range(adaptation.outputs, adaptation.reduced),
                    .expansion = in_rows_of(graph[adaptation.expansion], adaptation.outputs),
                    .adapters = rows == step.ids.cols ? step.adapters : step.logit_adapters,
                    .y = y,
                    .rank = adaptation.rank,
                    .part_ends = adaptation.part_ends,
                    .bias = op.bias,
                    .up_bias = op.up_bias,
                    .activation = op.activation,
                    .gated = adaptation.gated,
                    .accumulate = op.accumulate && !op.expert_mix});
  if (!op.expert_mix) return;
  graph.add(
      Elementwise{.a = op.expert_mix, .b = y, .c = op.accumulate ? op.y : Tensor(), .y = op.y, .a_repeat = y.cols});
}

}  // namespace bitmill
