// Collects the ops of one step, and hands out the memory for its activations.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/sizes.h"
#include "models/adapters.h"
#include "models/column_order.h"
#include "models/weight_store.h"
#include "ops/ops.h"

namespace bitmill {

/// Consecutive rows of a step that came as vectors, all from one image or the like.
struct StepSpan {
  int64_t sequence = 0;
  int64_t first_row = 0;
  Tensor inputs;  // its rows of `Step::inputs`
  Tensor starts;  // i32 [1, 2], of a batch of these rows alone
};

/// The inputs of a step, in device memory.
struct Step {
  Tensor ids;      // i32 [1, M]
  Tensor earlier;  // see `Embed`
  // Only if some rows come as vectors. Those are the first rows of `inputs`; the last M are room for the embedded ids.
  Tensor inputs;      // f32 [any, Network::input_width()]
  Tensor input_rows;  // i32 [1, M]: the row of `inputs` that each row of the step starts from
  std::vector<StepSpan> spans;
  Tensor host_inputs;  // f32 [M, any]; see `HostInputs`
  Batch batch;
  Batch window_batch;  // the same, with the pages of the caches that have a window
  Tensor logit_rows;   // i32 [1, L]: the rows that need logits, in order; L may be 0
  // Only if the network has adapters: that of each row, as in `LowRank`, and of each row that needs logits.
  Tensor adapters;
  Tensor logit_adapters;
  std::span<const KvCache> caches;
  std::span<const Tensor> states;  // for each of `Network::states`, f32 [slots, its size]
  Batch source_batch;  // for cross-attention: each sequence's rows as the last ones of what its encoder stored
  std::span<const KvCache> source_caches;
  Tensor token_types;            // i32 [1, M]: 1 in the second text of a pair; if absent, all are 0
  bool batch_invariant = false;  // a row's bits must not depend on the other rows, nor on how its prompt was cut
};

/// The same elements of a tensor with no gaps, `cols` in each row.
inline Tensor in_rows_of(const Tensor& tensor, int64_t cols) {
  return {tensor.data, tensor.dtype, tensor.rows * tensor.cols / cols, cols};
}

inline Tensor as_integers(const Tensor& words) { return {words.data, DType::i32, words.rows, words.cols}; }

/// Activations are stacked from `scratch` upwards with no check: the ops may run only if `scratch_bytes()` fits there.
class Graph {
 public:
  Graph(const WeightStore& weights, Step step, std::byte* scratch)
      : weights_(&weights), step_(std::move(step)), scratch_(scratch) {}

  [[nodiscard]] const Step& step() const { return step_; }
  [[nodiscard]] WeightView operator[](WeightId id) const { return (*weights_)[id]; }
  [[nodiscard]] Tensor operator[](VectorId id) const { return (*weights_)[id]; }
  [[nodiscard]] RmsScale operator[](RmsWeight norm) const { return {(*weights_)[norm.weight], norm.eps}; }

  /// What `Network::layer_inputs` made, for the rows that blocks get now.
  Tensor& layer_inputs() { return layer_inputs_; }

  template <class AnOp>
  void add(AnOp op) {
    if constexpr (requires { op.batch_invariant; }) op.batch_invariant = step_.batch_invariant;
    if constexpr (std::is_same_v<AnOp, Matmul>) {
      if (before_matmul) scoped([&] { before_matmul(*this, op); });
      if (const Tensor orders = weights_->column_orders(op.w)) op = with_gathered_input(*this, op, orders);
      const Adaptation* adaptation = step_.adapters ? weights_->adaptation(op.w) : nullptr;
      if (adaptation != nullptr) return scoped([&] { emit_adapted(*this, op, *adaptation); });
    } else if constexpr (requires { op.table; }) {
      weights_->require_natural_columns(op.table);
    } else if constexpr (requires { op.w; }) {
      weights_->require_natural_columns(op.w);
    }
    ops_.emplace_back(op);
  }
  void add_as_it_is(const Op& op) { ops_.push_back(op); }

  Tensor activation(int64_t rows, int64_t cols, DType type = DType::f32) {
    const Tensor tensor{scratch_ + top_, type, rows, cols};
    top_ += round_up(rows * cols * size_of(type), 256);
    most_bytes_ = std::max(most_bytes_, top_);
    return tensor;
  }

  /// The activations that `emit` makes are free again afterwards.
  template <class Emit>
  void scoped(const Emit& emit) {
    const int64_t top = top_;
    emit();
    top_ = top;
  }

  [[nodiscard]] int64_t scratch_bytes() const { return most_bytes_; }
  std::vector<Op> take_ops() { return std::exchange(ops_, {}); }

  std::function<void(Graph&, const Matmul&)> before_matmul;  // see `Network::before_matmul`

 private:
  const WeightStore* weights_;
  Step step_;
  Tensor layer_inputs_;
  std::byte* scratch_;
  int64_t top_ = 0;
  int64_t most_bytes_ = 0;
  std::vector<Op> ops_;
};

}  // namespace bitmill
