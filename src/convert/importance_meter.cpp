#include "convert/importance_meter.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <iterator>
#include <utility>

#include "base/error.h"
#include "models/builder.h"
#include "models/graph.h"
#include "models/reorder.h"

namespace bitmill::convert {
namespace {

using Origin = ImportanceMeter::Origin;
using Origins = std::map<const std::byte*, Origin>;  // by address

/// A GGUF file keeps its names. A folder's tensors get those that `quantize` would give them.
Origins origins_of(const Checkpoint& checkpoint) {
  Origins origins;
  const auto add = [&](const std::string& name, const std::vector<Matrix>& parts, const std::vector<int64_t>& order) {
    for (int64_t e = 0; e < std::ssize(parts); ++e) {
      origins[parts[e].streams[0]] = {name, e, std::ssize(parts), parts[e], order};
    }
  };
  if (checkpoint.kind() == CheckpointKind::gguf) {
    for (const StoredTensor& tensor : checkpoint.tensors()) {
      if (tensor.matrix.format == nullptr || tensor.bytes == 0) continue;
      std::vector<Matrix> parts;
      for (int64_t e = 0; tensor.shape.size() == 3 && e < tensor.shape[0]; ++e) parts.push_back(tensor.expert(e));
      add(tensor.name, parts.empty() ? std::vector{tensor.matrix} : parts, {});
    }
    return origins;
  }
  Builder model(checkpoint, {});
  for (const Inventory::Tensor& tensor : model.inventory().tensors) {
    const bool is_dealt = model.settings().family().rewrites_in(kGguf, Change::dealt_columns, tensor.name) &&
                          !model.is_rewritten(Change::dealt_columns, tensor.name);
    add(tensor.gguf_name(), tensor.parts,
        is_dealt ? order_after(Change::dealt_columns, false, model.inventory(), tensor.shape.back())
                 : std::vector<int64_t>());
  }
  return origins;
}

/// The one that holds these rows. Null if they are not the checkpoint's.
const Origin* find_origin(const Origins& origins, const Matrix& rows) {
  const auto after = origins.upper_bound(rows.streams[0]);
  if (after == origins.begin()) return nullptr;
  const Origin& origin = std::prev(after)->second;
  const std::byte* end = origin.matrix.row_range(origin.matrix.rows, 0).streams[0];
  return std::less()(rows.streams[0], end) ? &origin : nullptr;
}

}  // namespace

ImportanceMeter::ImportanceMeter(const Checkpoint& checkpoint, Network& network, Device& device) : device_(device) {
  const Origins origins = origins_of(checkpoint);
  for (WeightId id; id.index < network.weights.size(); ++id.index) {
    const WeightRecipe& recipe = network.weights.recipe(id);
    Tap tap{id};
    for (int64_t i = 0; i < std::ssize(recipe.parts); ++i) {
      const Origin* origin = find_origin(origins, recipe.parts[i].matrix);
      if (origin != nullptr) tap.readers.emplace(i * recipe.experts / std::ssize(recipe.parts), *origin);
    }
    if (tap.readers.empty()) continue;
    const WeightPart& first = recipe.parts[0];
    const int64_t cols = first.transposed ? first.matrix.rows : first.matrix.cols;
    const std::vector<uint32_t> zeros(recipe.experts * (cols + 1));
    tap.memory = device.allocate(4 * std::ssize(zeros));
    device.upload(tap.memory.get(), zeros.data(), 4 * std::ssize(zeros));
    tap.sums = {tap.memory.get(), DType::f32, recipe.experts, cols};
    tap.counts = {tap.memory.get() + 4 * recipe.experts * cols, DType::i32, 1, recipe.experts};
    taps_.push_back(std::move(tap));
  }
  network.before_matmul = [this](Graph& graph, const Matmul& op) { add_ops(graph, op); };
}

void ImportanceMeter::add_ops(Graph& graph, const Matmul& op) const {
  const auto tap = std::ranges::find(taps_, op.w.weights, [&](const Tap& each) { return graph[each.id].weights; });
  if (tap == taps_.end() || op.w.weights == nullptr) return;  // a plan of memory comes before the weights
  const int64_t first = op.expert_ids ? 0 : op.w.expert;
  const int64_t experts = op.expert_ids ? tap->sums.rows : 1;
  graph.add(SumSquares{normed_input(graph, op), op.expert_ids, tap->sums.row_range(first, experts),
                       tap->counts.col_range(first, experts)});
}

ImportanceMatrix ImportanceMeter::result() const {
  ImportanceMatrix matrix;
  for (const Tap& tap : taps_) {
    const int64_t cols = tap.sums.cols;
    std::vector<float> sums(tap.sums.rows * cols);
    std::vector<int32_t> counts(tap.counts.cols);
    device_.download(sums.data(), tap.sums.data, 4 * std::ssize(sums));
    device_.download(counts.data(), tap.counts.data, 4 * std::ssize(counts));
    if (std::ranges::max(counts) == 0) continue;  // no matmul reads it
    if (!std::ranges::all_of(sums, [](float sum) { return std::isfinite(sum); })) {
      fail(ErrorKind::bad_file, "the input of {} is not finite: check the model's weights",
           tap.readers.begin()->second.name);
    }
    for (const auto& [row, origin] : tap.readers) {
      ImportanceMatrix::Entry& entry = matrix.entries[origin.name];
      entry.sums.resize(origin.experts * cols);
      entry.counts.resize(origin.experts);
      entry.counts[origin.expert] = static_cast<float>(counts[row]);
      for (int64_t i = 0; i < cols; ++i) {
        entry.sums[origin.expert * cols + i] =
            sums[row * cols + (origin.column_order.empty() ? i : origin.column_order[i])];
      }
    }
  }
  return matrix;
}

}  // namespace bitmill::convert
