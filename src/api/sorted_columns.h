// Ops on weights whose columns are stored in another order, as GPTQ's are with `desc_act`.
#pragma once

#include <cstdint>
#include <span>

#include "ops/device.h"
#include "ops/matmul.h"

namespace bitmill::detail {

class SortedColumns {
 public:
  /// Throws unless `order` has each of the columns once.
  SortedColumns(Device& device, std::span<const int32_t> order, int64_t cols);

  /// Gathers the input in the weights' order first.
  void run(Device& device, Matmul op, Stream stream) const;
  /// Puts the result's columns back in their natural order.
  void run(Device& device, Embed op, Stream stream) const;

 private:
  Buffer memory_;
  Tensor order_;
  Tensor inverse_;
};

}  // namespace bitmill::detail
