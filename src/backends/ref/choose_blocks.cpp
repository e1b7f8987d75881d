// The indexer, over pages laid out as [token][dimension].
#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/ref/ref_ops.h"
#include "backends/ref/rows.h"

namespace bitmill::ref {
namespace {

struct IndexedSequence {
  const ChooseBlocks& op;
  int64_t index;
  Fault& fault;

  /// Absent if the page table does not lead into the cache.
  [[nodiscard]] Tensor slot(int64_t position) const {
    if (!fault.check(position, op.batch.page_table.cols * kPageTokens)) return {};
    const int64_t page = int_at(op.batch.page_table, index, position / kPageTokens);
    if (!fault.check(page, op.cache.pages)) return {};
    const Tensor all{op.cache.data, DType::f32, op.cache.pages * kPageTokens, op.k.cols};
    return all.row_range(page * kPageTokens + position % kPageTokens, 1);
  }
};

void store_rounded(const Tensor& slot, Row key) {
  constexpr int kBits = 11;
  for (double& v : key) {
    int exponent = 0;
    const double fraction = std::frexp(v, &exponent);
    v = std::ldexp(std::nearbyint(std::ldexp(fraction, kBits)), exponent - kBits);
  }
  store_row(slot, 0, key);
}

void store_index_key(const IndexedSequence& sequence, int64_t row) {
  const ChooseBlocks& op = sequence.op;
  const int64_t position = int_at(op.batch.positions, 0, row);
  const Tensor slot = sequence.slot(position);
  if (!slot) return;
  store_rounded(slot, load_row(op.k, row));
  const int64_t first = position + 1 - op.blocks.size;
  if (first % op.blocks.size != 0) return;
  Row key(op.k.cols);
  for (int64_t token = first; token <= position; ++token) {
    const Row term = load_row(sequence.slot(token), 0);
    for (int64_t d = 0; d < op.k.cols; ++d) key[d] += term[d] / static_cast<double>(op.blocks.size);
  }
  rms_scale(key, op.k_norm);
  rotate(key, op.rotation, [&](int64_t) { return static_cast<int32_t>(first); });
  store_rounded(slot, key);
}

void choose_for_row(const IndexedSequence& sequence, int64_t row) {
  const ChooseBlocks& op = sequence.op;
  const int32_t position = int_at(op.batch.positions, 0, row);
  if (!sequence.slot(position)) return;
  const int64_t dim = op.k.cols;
  const int64_t budget = op.blocks.chosen.cols;
  Row q = load_row(op.q, row);
  const auto head = [&](int64_t first) { return std::span(q).subspan(first, dim); };
  for (int64_t first = 0; first < op.q.cols; first += dim) {
    rms_scale(head(first), op.q_norm);
    rotate(head(first), op.rotation, [&](int64_t) { return position; });
  }
  Row scores(std::max(op.blocks.whole(position), budget));
  for (int64_t block = 0; block < op.blocks.whole(position); ++block) {
    const Tensor slot = sequence.slot((block + 1) * op.blocks.size - 1);
    for (int64_t first = 0; slot && first < op.q.cols; first += dim) {
      scores[block] += std::max(0.0, dot(head(first), std::span(static_cast<const float*>(slot.data), dim)));
    }
  }
  std::vector<int32_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order,
                    [&](int32_t a, int32_t b) { return scores[a] != scores[b] ? scores[a] > scores[b] : a < b; });
  order.resize(budget);
  std::ranges::sort(order);
  std::ranges::copy(order, &int_at(op.blocks.chosen, row, 0));
}

}  // namespace

void execute(const ChooseBlocks& op, Fault& fault) {
  for (const auto pass : {store_index_key, choose_for_row}) {
    for (int64_t s = 0; s < op.batch.page_table.rows; ++s) {
      const int64_t first = int_at(op.batch.starts, 0, s);
      const int64_t end = int_at(op.batch.starts, 0, s + 1);
      if (!fault.check(first, end) || !fault.check(end - 1, op.q.rows)) continue;
      for (int64_t row = first; row < end; ++row) pass({op, s, fault}, row);
    }
  }
}

}  // namespace bitmill::ref
