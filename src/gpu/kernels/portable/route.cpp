// The router's choice of experts, one warp a token.
#include "gpu/kernels/portable/route.h"

#include "base/sizes.h"
#include "gpu/kernels/common/chain.h"
#include "gpu/kernels/common/routing.h"

namespace bitmill::gpu {
namespace {

constexpr int kWarps = 4;

struct RouteProblem {
  Routing routing;
  bool in_chain = false;

  auto operator<=>(const RouteProblem&) const = default;
};

Kernel route(const RouteProblem& p, const Target& target) {
  KernelBuilder k("route", target, {.threads = kWarps * kWarpSize, .blocks_per_sm = kChainBlocksPerSm});
  k.release_next_kernel();
  const U32 token = k.warp() * k.block_count() + k.block_index();
  const auto row_start = [&](const std::string& name) {
    return k.scalar<uint64_t>(name + "_stride") * convert<uint64_t>(token);
  };
  const Ptr<float> logits = k.global<float>("logits") + row_start("logits");
  const Ptr<uint32_t> id = k.global<uint32_t>("ids") + row_start("ids") + k.lane();
  const Ptr<float> mix = k.global<float>("mix") + row_start("mix") + k.lane();
  const Vals<float> bias = load_choice_bias(k, p.routing);
  k.await_previous_kernel();
  k.when(token < k.scalar<uint32_t>("tokens"), [&] {
    const ChosenExpert chosen = choose_experts(k, p.routing, logits, bias);
    k.when(k.lane() < p.routing.slots(), [&] {
      id.store(chosen.id);
      mix.store(chosen.mix);
    });
  });
  if (p.in_chain) claim_half_of_sm(k);
  return k.finish();
}

}  // namespace

void launch_route(const Route& op, Plan& plan) {
  const int64_t tokens = op.logits.rows;
  const int64_t sm_count = plan.target().sm_count;
  const int64_t blocks = std::max(sm_count, ceil_div(tokens, kWarps));
  Args args;
  args.tensor("logits", op.logits).tensor("ids", op.ids).tensor("mix", op.mix).integer("tokens", tokens);
  Routing::pass(op, args);
  plan.launch(route, RouteProblem{Routing(op), blocks == sm_count}, {blocks}, std::move(args));
}

}  // namespace bitmill::gpu
