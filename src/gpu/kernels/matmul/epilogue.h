// What happens to a matmul's sums on their way to y.
#pragma once

#include <compare>

#include "gpu/kernels/common/math.h"
#include "gpu/kernels/common/tensor_ref.h"
#include "ops/matmul.h"

namespace bitmill::gpu {

struct Epilogue {
  TensorKind y;
  bool bias = false;
  bool gated = false;
  bool accumulate = false;
  Activation activation = Activation::none;

  Epilogue() = default;
  Epilogue(const Matmul& op, bool is_gated)
      : y(op.y), bias(op.bias), gated(is_gated), accumulate(op.accumulate), activation(op.activation) {}
  auto operator<=>(const Epilogue&) const = default;

  [[nodiscard]] int outputs_a_tile() const { return gated ? 8 : 16; }

  [[nodiscard]] F32 load_bias(KernelBuilder& k, U32 output) const {
    return bias ? (k.constant<float>("bias") + output).load() : 0.0F;
  }

  /// `up` matters only if gated.
  [[nodiscard]] F32 apply(F32 sum, F32 up, F32 bias_value) const {
    return gated ? activate(activation, sum) * up : activate(activation, sum + bias_value);
  }

  void write(const TensorRef& at, F32 value) const {
    if (!accumulate) return at.store(value);
    at.bytes().as<float>().atomic_add(value);  // each element has one writer, so this is an add that need not wait
  }
};

}  // namespace bitmill::gpu
