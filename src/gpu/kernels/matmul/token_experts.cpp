#include "gpu/kernels/matmul/token_experts.h"

#include <string>

#include "gpu/kernels/common/math.h"

namespace bitmill::gpu {
namespace {

/// Past L1, which may hold the last layer's values if the kernel has not yet waited.
Ptr<uint32_t> row_of(KernelBuilder& k, const std::string& name, U32 token) {
  return k.global<uint32_t>(name).with(ir::Cache::coherent) + mul_wide(token, k.scalar<uint32_t>(name + "_stride"));
}

bool overlap(const Tensor& a, const Tensor& b) {
  const auto begin = [](const Tensor& t) { return std::bit_cast<uintptr_t>(t.data); };
  const auto end = [&](const Tensor& t) { return begin(t) + ((t.rows - 1) * t.stride + t.cols) * size_of(t.dtype); };
  return begin(a) < end(b) && begin(b) < end(a);
}

}  // namespace

ExpertProblem::ExpertProblem(const Matmul& op, const FusedRoute* route, const Plan& plan, Args& args) {
  if (!op.expert_ids) return;
  form = op.expert_mix ? ExpertForm::side_by_side : ExpertForm::stacked;
  slots = static_cast<int>(op.expert_ids.cols);
  several_tokens = op.expert_ids.rows > 1;
  known_early = route != nullptr ? route->stored : plan.may_read_early(op.expert_ids);
  args.tensor("ids", op.expert_ids).tensor("mix", route != nullptr ? route->op.mix : op.expert_mix);
  if (route == nullptr) return;
  routing = Routing(route->op);
  stores_choice = !route->stored;
  Routing::pass(route->op, args.tensor("logits", route->op.logits));
}

TokenExperts find_experts(KernelBuilder& k, const ExpertProblem& p, U32 token, const Vals<float>& choice_bias) {
  const U32 count = k.scalar<uint32_t>("experts");
  if (!p.routing) {
    const U32 id = (row_of(k, "ids", token) + min(k.lane(), p.slots - 1)).load();
    return {id, id < count};
  }
  const ChosenExpert chosen = choose_experts(k, *p.routing, row_of(k, "logits", token).as<float>(), choice_bias);
  return {chosen.id, chosen.id < count, chosen.mix};
}

F32 load_mix(KernelBuilder& k, const ExpertProblem& p, U32 token) {
  return (row_of(k, "mix", token).as<float>() + min(k.lane(), p.slots - 1)).load();
}

void publish_experts(KernelBuilder& k, const ExpertProblem& p, U32 token, const TokenExperts& experts) {
  const Bool has_slot = k.thread_index() < p.slots;
  k.when(has_slot & !experts.exists, [&] { report_fault(k); });
  if (!p.stores_choice) return;
  k.when(has_slot & (k.block_index() == 0), [&] {
    (row_of(k, "ids", token) + k.lane()).store(experts.id);
    (row_of(k, "mix", token).as<float>() + k.lane()).store(experts.mix);
  });
}

bool can_fuse(const Route& route, const Matmul& matmul) {
  if (!same_view(matmul.expert_ids, route.ids) || (matmul.expert_mix && !same_view(matmul.expert_mix, route.mix))) {
    return false;
  }
  // The blocks of one launch keep no order, so neither op may write what the other uses.
  for (const Tensor& written : {route.ids, route.mix}) {
    if (overlap(written, matmul.x) || overlap(written, matmul.y)) return false;
  }
  return !overlap(route.logits, matmul.y);
}

// A kernel with experts waits before it releases the next, which may then read early what this one reads.
void offer_experts(const Matmul& op, const ExpertProblem& p, const FusedRoute* route, Plan& plan) {
  if (p.form != ExpertForm::stacked) return;
  if (!p.stores_choice) return plan.allow_early_read(op.expert_ids);
  const Matmul* next = plan.next_matmul();
  if (next != nullptr && can_fuse(route->op, *next)) plan.hand_over(FusedRoute{route->op, true}, plan.scratch(0), 0);
}

}  // namespace bitmill::gpu
