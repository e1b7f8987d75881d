// How a group of threads walks along one row, for the ops that reduce it and then rewrite it.
#pragma once

#include <compare>
#include <functional>
#include <initializer_list>

#include "gpu/kernels/common/tensor_ref.h"
#include "gpu/kernels/plan.h"

namespace bitmill::gpu {

/// The most adjacent elements that a thread can move in one access to each of these tensors. Absent ones are skipped.
int widest_run(std::initializer_list<Tensor> tensors);

/// Part of a problem. A stretch is what the threads of a row hold at once: `runs` runs of `run` elements each.
struct RowShape {
  int64_t width = 0;
  int run = 1;
  int runs = 1;
  int threads = 1;  // of one row; if they are a warp or less, a block has several rows

  RowShape() = default;
  RowShape(int64_t row_width, int widest);
  auto operator<=>(const RowShape&) const = default;

  [[nodiscard]] int stretch() const { return threads * runs * run; }
  [[nodiscard]] bool fits_registers() const { return width <= stretch(); }
  [[nodiscard]] BlockShape block() const;
  [[nodiscard]] Grid grid(int64_t rows) const;
};

/// The launch has the argument `rows`.
class RowSweep {
 public:
  /// A thread's values in the stretch that starts at a column.
  using Values = std::function<Vals<float>(U32)>;

  RowSweep(KernelBuilder& k, const RowShape& shape);

  [[nodiscard]] U32 index() const { return index_; }
  void for_each_stretch(const std::function<void(U32)>& body) const;
  /// Keeps the values in registers if the row is one stretch. Otherwise every sweep computes them again.
  [[nodiscard]] Values remember(const Values& compute) const;

  [[nodiscard]] Vals<float> load(const TensorRef& row, U32 start, float padding = 0, Where = Where::current()) const;
  /// `values`, with zeros past the end of the row.
  [[nodiscard]] Vals<float> clip(U32 start, Vals<float> values) const;
  /// Calls `body(column, i)` for each of the thread's runs that is in the row; its values start at number i.
  void for_each_run(U32 start, const std::function<void(U32, int)>& body) const;

  // Over the row's threads.
  [[nodiscard]] F32 sum(F32 value) const;
  [[nodiscard]] F32 max(F32 value) const;

 private:
  [[nodiscard]] U32 column(U32 start, int run) const;
  [[nodiscard]] Bool inside(U32 start, int run) const;

  KernelBuilder* k_;
  RowShape shape_;
  U32 index_;
  Bool real_;
};

}  // namespace bitmill::gpu
