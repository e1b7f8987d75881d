// Attention over pages laid out as [token][key or value][head][dimension]. A latent cache has keys alone.
#include <algorithm>
#include <cmath>

#include "backends/ref/ref_ops.h"
#include "backends/ref/rows.h"

namespace bitmill::ref {
namespace {

struct Sequence {
  const Attention& op;
  int64_t index;
  Fault& fault;

  /// A token's keys and then its values, or null if the page table does not lead into the cache.
  [[nodiscard]] float* slot(int64_t position) const {
    if (!fault.check(position, op.batch.page_table.cols * kPageTokens)) return nullptr;
    const int64_t page = int_at(op.batch.page_table, index, position / kPageTokens);
    if (!fault.check(page, op.cache.pages)) return nullptr;
    const int64_t token = page * kPageTokens + position % kPageTokens;
    return static_cast<float*>(op.cache.data) +
           token * op.cache.layout.sides() * op.cache.layout.heads * op.cache.layout.head_dim;
  }
};

Row load_heads(const Attention& op, const Tensor& tensor, int64_t row, const RmsScale& norm) {
  Row x = load_row(tensor, row);
  const Tensor& positions = op.batch.rotary_positions ? op.batch.rotary_positions : op.batch.positions;
  for (int64_t first = 0; first < tensor.cols; first += op.cache.layout.head_dim) {
    const auto head = std::span(x).subspan(first, op.cache.layout.head_dim);
    rms_scale(head, norm);
    rotate(head, op.rotation, [&](int64_t pair) {
      const uint32_t axis = op.rotary_axes ? int_at(op.rotary_axes, 0, pair) : 0;
      return int_at(positions, axis < positions.rows ? axis : 0, row);
    });
  }
  return x;
}

/// A head of a latent attention: its latent, and after it a part that is turned.
Row join_latent_head(const Attention& op, int64_t row, Row latent, Row rotary) {
  const Tensor& positions = op.batch.rotary_positions ? op.batch.rotary_positions : op.batch.positions;
  rotate(rotary, op.rotation, [&](int64_t) { return int_at(positions, 0, row); });
  latent.insert(latent.end(), rotary.begin(), rotary.end());
  return latent;
}

Row load_keys(const Attention& op, int64_t row) {
  const int64_t width = op.cache.layout.latent;
  if (width == 0) return load_heads(op, op.k, row, op.k_norm);
  Row latent = load_row(op.k.col_range(0, width), row);
  rms_scale(latent, op.k_norm);
  return join_latent_head(op, row, std::move(latent), load_row(op.k.col_range(width, op.k.cols - width), row));
}

Row load_queries(const Attention& op, int64_t row) {
  const int64_t width = op.cache.layout.latent;
  if (width == 0) return load_heads(op, op.q, row, op.q_norm);
  const int64_t heads = op.q.cols / width;
  Row all;
  for (int64_t head = 0; head < heads; ++head) {
    const Row one = join_latent_head(op, row, load_row(op.q.col_range(head * width, width), row),
                                     load_row(op.q_rotary, row * heads + head));
    all.insert(all.end(), one.begin(), one.end());
  }
  return all;
}

/// Drops the slots, one for each position, that a sparse row does not see.
void keep_chosen(const Sequence& sequence, int64_t row, std::vector<const float*>& slots) {
  const KeyBlocks& blocks = sequence.op.variant.blocks;
  const int64_t position = std::ssize(slots) - 1;
  const int64_t whole = blocks.whole(position);
  std::vector<const float*> kept(slots.begin() + whole * blocks.size, slots.end());
  for (int64_t i = 0; i < std::min(whole, blocks.chosen.cols); ++i) {
    const int64_t block = blocks.block(row, position, i);
    if (!sequence.fault.check(block, whole)) continue;
    kept.insert(kept.end(), slots.begin() + block * blocks.size, slots.begin() + (block + 1) * blocks.size);
  }
  slots = std::move(kept);
}

void store(const Sequence& sequence, int64_t row) {
  const Attention& op = sequence.op;
  float* slot = sequence.slot(int_at(op.batch.positions, 0, row));
  if (slot == nullptr) return;
  const Tensor pair{slot, DType::f32, 2, op.k.cols};
  store_row(pair, 0, load_keys(op, row));
  if (op.v) store_row(pair, 1, load_row(op.v, row));
}

void attend(const Sequence& sequence, int64_t row, int64_t last_position) {
  const Attention& op = sequence.op;
  const int64_t position = int_at(op.batch.positions, 0, row);
  const AttentionVariant& variant = op.variant;
  std::vector<const float*> slots;
  for (int64_t key = variant.first_key(position); key < variant.end_key(position, last_position + 1); ++key) {
    slots.push_back(sequence.slot(key));
    if (slots.back() == nullptr) return;
  }
  if (variant.blocks) keep_chosen(sequence, row, slots);
  if (slots.empty()) return;

  const int64_t dim = op.cache.layout.head_dim;
  const int64_t kv_width = op.cache.layout.heads * dim;
  const int64_t value_dim = op.cache.layout.value_dim();
  const Row q = load_queries(op, row);
  Row y(op.q.cols);
  const Row sinks = variant.sinks ? load_row(variant.sinks, 0) : Row();
  Row scores(slots.size() + (variant.sinks ? 1 : 0));
  for (int64_t head = 0; head < op.q.cols / value_dim; ++head) {
    const int64_t kv_first = head / (std::ssize(q) / kv_width) * dim;
    for (size_t i = 0; i < slots.size(); ++i) {
      const double score = op.scale * dot(std::span(q).subspan(head * dim, dim), std::span(slots[i] + kv_first, dim));
      scores[i] = variant.soft_cap == 0 ? score : variant.soft_cap * std::tanh(score / variant.soft_cap);
      if (variant.relative_bias)
        scores[i] += variant.bias(head, variant.first_key(position) + static_cast<int64_t>(i) - position);
    }
    if (variant.sinks) scores.back() = sinks[head];
    softmax(scores);
    for (size_t i = 0; i < slots.size(); ++i) {
      const float* value = slots[i] + (op.cache.layout.latent > 0 ? 0 : kv_width) + kv_first;
      for (int64_t d = 0; d < value_dim; ++d) y[head * value_dim + d] += scores[i] * value[d];
    }
  }
  store_row(op.y, row, y);
}

}  // namespace

int64_t kv_page_bytes(const KvLayout& layout) {
  return kPageTokens * layout.sides() * layout.heads * layout.head_dim * size_of(DType::f32);
}

void execute(const Attention& op, Fault& fault) {
  const Batch& batch = op.batch;
  const auto for_each_sequence = [&](const auto& body) {
    for (int64_t s = 0; s < batch.page_table.rows; ++s) {
      const int64_t first = int_at(batch.starts, 0, s);
      const int64_t end = int_at(batch.starts, 0, s + 1);
      if (fault.check(first, end) && fault.check(end - 1, batch.positions.cols)) body({op, s, fault}, first, end);
    }
  };
  // All stores come first: a sequence may read pages of a shared prefix that another one fills in this step.
  if (op.k) {
    for_each_sequence([&](const Sequence& sequence, int64_t first, int64_t end) {
      for (int64_t row = first; row < end; ++row) store(sequence, row);
    });
  }
  if (op.q) {
    for_each_sequence([&](const Sequence& sequence, int64_t first, int64_t end) {
      const int64_t last = int_at(batch.positions, 0, end - 1);
      for_each_index(end - first, 2 * last * op.q.cols, [&](int64_t i) { attend(sequence, first + i, last); });
    });
  }
}

}  // namespace bitmill::ref
