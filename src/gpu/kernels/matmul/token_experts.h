// A token's experts in the streaming matmul, where they act as one matrix.
//
// Top-k takes a warp less time than the shortest launch. So a `Route` just before the matmul gets no launch of its
// own: every warp works out the choice from the logits. The down projection does so once more, since it may read the
// logits, but not the ids, while gate and up still run.
#pragma once

#include <optional>

#include "gpu/kernels/common/routing.h"
#include "gpu/lang/warp.h"
#include "ops/matmul.h"

namespace bitmill::gpu {

enum class ExpertForm {
  none,
  stacked,       // one above another: the slots share x, and each has its own outputs
  side_by_side,  // each slot has its own x, weighted by its mix, and the outputs add up
};

/// The note that a `Route`, or a matmul that did its work, hands to the matmul after it.
struct FusedRoute {
  Route op;
  bool stored = false;  // an earlier launch writes the ids and the mix
};

/// Part of a problem.
struct ExpertProblem {
  ExpertForm form = ExpertForm::none;
  int slots = 1;
  std::optional<Routing> routing;  // if absent, the ids and the mix are read from memory
  bool several_tokens = false;
  bool stores_choice = false;
  bool known_early = true;  // before the previous kernel has ended

  ExpertProblem() = default;
  /// Sets the arguments that the functions below read. `route` is what the plan was handed, or null.
  ExpertProblem(const Matmul& op, const FusedRoute* route, const Plan& plan, Args& args);
  explicit operator bool() const { return form != ExpertForm::none; }
  auto operator<=>(const ExpertProblem&) const = default;
};

/// Lane j has slot j.
struct TokenExperts {
  U32 id;
  Bool exists;
  F32 mix;

  // An expert that does not exist is read as the first one, and has no weight.
  [[nodiscard]] U32 id_of(U32 slot) const { return shuffle(select(exists, id, U32(0)), slot); }
  [[nodiscard]] F32 mix_of(U32 slot) const { return shuffle(select(exists, mix, F32(0.0F)), slot); }
};

/// `choice_bias` is from `load_choice_bias`. Without routing, the mix is left to `load_mix`.
TokenExperts find_experts(KernelBuilder& k, const ExpertProblem& p, U32 token, const Vals<float>& choice_bias);
F32 load_mix(KernelBuilder& k, const ExpertProblem& p, U32 token);
/// After the wait for the previous kernel: reports an id out of range, and stores the choice if that falls to it.
void publish_experts(KernelBuilder& k, const ExpertProblem& p, U32 token, const TokenExperts& experts);

/// Whether `matmul` can do the work of `route`, should it take the streaming kernel.
bool can_fuse(const Route& route, const Matmul& matmul);
/// After the matmul's launch: tells the next op how it can learn the experts early.
void offer_experts(const Matmul& op, const ExpertProblem& p, const FusedRoute* route, Plan& plan);

}  // namespace bitmill::gpu
