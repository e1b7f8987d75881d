#include "gpu/kernels/lower.h"

namespace bitmill::gpu {

void lower(std::span<const Op> ops, Plan& plan) {
  for (const Op& op : ops) {
    std::visit([&](const auto& each) { lower(each, plan); }, op);
    plan.end_op();
  }
}

}  // namespace bitmill::gpu
