#include "ops/weights.h"

#include "base/error.h"

namespace bitmill {

WeightShape shape_of(const WeightSource& source) {
  constexpr auto kInvalid = ErrorKind::invalid_argument;
  const auto count = static_cast<int64_t>(source.parts.size());
  if (source.experts < 1 || count == 0 || count % source.experts != 0) {
    fail(kInvalid, "weights: {} matrices cannot make {} experts", count, source.experts);
  }
  const int64_t per_expert = source.parts_per_expert();
  WeightShape shape{
      .experts = source.experts, .cols = source.parts[0].cols, .gated = source.gated, .parts = per_expert};
  for (int64_t i = 0; i < count; ++i) {
    const Matrix& part = source.parts[i];
    const Matrix& model = source.parts[source.gated ? 0 : i % per_expert];
    if (part.rows < 1 || part.cols < 1) fail(kInvalid, "weights: the shape {} x {} is empty", part.rows, part.cols);
    if (part.cols % part.format->block != 0) {
      fail(kInvalid, "weights: K = {} is not a multiple of {}, the block of {}", part.cols, part.format->block,
           part.format->name);
    }
    if (!part.format->runs_as.empty()) {
      fail(kInvalid, "weights: {} cannot be used in place; prepare it", part.format->name);
    }
    invariant(part.column_order == nullptr, "a device gets columns as they are stored, and inputs to suit");
    if (part.cols != shape.cols) fail(kInvalid, "weights: parts with K = {} and K = {}", shape.cols, part.cols);
    if (part.rows != model.rows || part.format != model.format) {
      fail(kInvalid, "weights: {} rows of {} where {} rows of {} are needed", part.rows, part.format->name, model.rows,
           model.format->name);
    }
    if (part.scale != model.scale && part.format->is_dense()) {
      fail(kInvalid, "weights: gate, up and experts in {} must have the same tensor scale", part.format->name);
    }
    if (i < per_expert) shape.rows += part.rows;
  }
  if (source.gated && per_expert != 2) fail(kInvalid, "weights: gate and up are two parts, not {}", per_expert);
  return shape;
}

}  // namespace bitmill
