#include "api/sorted_columns.h"

#include <array>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/sizes.h"
#include "ops/ops.h"

namespace bitmill::detail {
namespace {

/// Two f32 tensors of one shape, for ops on a stream.
struct Stages {
  Buffer memory;
  Tensor first;
  Tensor second;

  Stages(Device& device, const Tensor& like, Stream stream) {
    const int64_t bytes = round_up(checked_mul(checked_mul(like.rows, like.cols), 4), int64_t{256});
    memory = device.allocate_queued(checked_mul(bytes, 2), stream);
    first = {memory.get(), DType::f32, like.rows, like.cols};
    second = {static_cast<std::byte*>(memory.get()) + bytes, DType::f32, like.rows, like.cols};
  }
};

}  // namespace

SortedColumns::SortedColumns(Device& device, std::span<const int32_t> order, int64_t cols) {
  constexpr auto kInvalid = ErrorKind::invalid_argument;
  if (std::ssize(order) != cols)
    fail(kInvalid, "weights: column_order has {} columns, and K is {}", order.size(), cols);
  std::vector<int32_t> both(order.begin(), order.end());
  both.resize(2 * cols, -1);
  for (int32_t stored = 0; stored < cols; ++stored) {
    const int32_t column = both[stored];
    if (column < 0 || column >= cols || std::exchange(both[cols + column], stored) >= 0) {
      fail(kInvalid, "weights: column_order has {} at {}, and must have each of the {} columns once", column, stored,
           cols);
    }
  }
  memory_ = device.allocate(8 * cols);
  device.upload(memory_.get(), both.data(), 8 * cols);
  device.synchronize({});
  const Tensor rows{memory_.get(), DType::i32, 2, cols};
  order_ = rows.row_range(0, 1);
  inverse_ = rows.row_range(1, 1);
}

void SortedColumns::run(Device& device, Matmul op, Stream stream) const {
  validate(op, device);
  const Stages stages(device, op.x, stream);
  const Tensor x = std::exchange(op.x, stages.second);
  const RmsScale norm = std::exchange(op.norm, {});
  const Op widen = norm ? Op(Norm{.x = x, .y = stages.first, .weight = norm.weight, .eps = norm.eps})
                        : Op(Elementwise{.a = x, .y = stages.first});
  device.run(std::array<Op, 3>{widen, GatherColumns{stages.first, {}, order_, stages.second}, op}, stream);
}

void SortedColumns::run(Device& device, Embed op, Stream stream) const {
  validate(op, device);
  const Stages stages(device, op.y, stream);
  const Elementwise narrow{.a = stages.second, .y = std::exchange(op.y, stages.first)};
  device.run(std::array<Op, 3>{op, GatherColumns{stages.first, {}, inverse_, stages.second}, narrow}, stream);
}

}  // namespace bitmill::detail
