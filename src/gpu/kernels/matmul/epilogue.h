// What happens to a matmul's sums on their way to y.
#pragma once

#include <compare>
#include <string>

#include "gpu/kernels/common/math.h"
#include "gpu/kernels/common/tensor_ref.h"
#include "gpu/kernels/plan.h"
#include "ops/matmul.h"

namespace bitmill::gpu {

/// The op for some of its outputs.
inline Matmul narrowed(Matmul op, int64_t first_output, int64_t outputs) {
  for (Tensor* tensor : {&op.y, &op.bias, &op.up_bias}) {
    if (*tensor) *tensor = tensor->col_range(first_output, outputs);
  }
  return op;
}

/// Of one output. `up` matters only if the weights are gated.
struct OutputBias {
  F32 sum;
  F32 up;
};

struct Epilogue {
  TensorKind y;
  bool bias = false;
  bool bias_by_expert = false;
  bool gated = false;
  bool accumulate = false;
  Activation activation = Activation::none;
  GateClamp clamp;

  Epilogue() = default;
  Epilogue(const Matmul& op, bool is_gated)
      : y(op.y),
        bias(op.bias),
        bias_by_expert(op.bias && op.expert_ids),
        gated(is_gated),
        accumulate(op.accumulate),
        activation(op.activation),
        clamp(op.clamp) {}
  auto operator<=>(const Epilogue&) const = default;

  [[nodiscard]] int outputs_a_tile() const { return gated ? 8 : 16; }

  /// Sets the arguments that `load_bias` reads.
  static void pass(const Matmul& op, Args& args) { args.tensor("bias", op.bias).tensor("up_bias", op.up_bias); }

  /// `expert` must exist.
  [[nodiscard]] OutputBias load_bias(KernelBuilder& k, U32 output, U32 expert = 0) const {
    const auto load = [&](const std::string& name) {
      const Ptr<float> at = k.constant<float>(name) + output;
      return (bias_by_expert ? at + mul_wide(expert, k.scalar<uint32_t>(name + "_stride")) : at).load();
    };
    return {bias ? load("bias") : 0.0F, bias && gated ? load("up_bias") : 0.0F};
  }

  /// `up` matters only if gated.
  [[nodiscard]] F32 apply(F32 sum, F32 up, const OutputBias& added) const {
    if (!gated) return activate(activation, sum + added.sum);
    if (bias) {
      sum = sum + added.sum;
      up = up + added.up;
    }
    if (!clamp) return activate(activation, sum) * up;
    return activate(activation, min(sum, clamp.limit)) * (max(min(up, clamp.limit), -clamp.limit) + clamp.up_offset);
  }

  void write(const TensorRef& at, F32 value) const {
    if (!accumulate) return at.store(value);
    at.bytes().as<float>().atomic_add(value);  // each element has one writer, so this is an add that need not wait
  }
};

}  // namespace bitmill::gpu
