#include "gpu/kernels/lower.h"

#include "ops/ops.h"

namespace bitmill::gpu {

void lower(std::span<const Op> ops, Plan& plan) {
  for (size_t i = 0; i < ops.size(); ++i) {
    plan.begin_op(i + 1 < ops.size() ? std::get_if<Matmul>(&ops[i + 1]) : nullptr);
    std::visit([&](const auto& op) { lower(op, plan); }, ops[i]);
  }
}

}  // namespace bitmill::gpu
