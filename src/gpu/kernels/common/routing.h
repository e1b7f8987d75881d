// The choice of experts for one token, by one warp.
#pragma once

#include <compare>

#include "gpu/kernels/plan.h"
#include "gpu/lang/builder.h"
#include "ops/route.h"

namespace bitmill::gpu {

/// What a kernel bakes in about a `Route`. Part of a problem.
struct Routing {
  int experts = 0;
  int chosen = 0;
  bool sigmoid = false;
  bool renormalize = true;
  bool biased = false;
  int groups = 1;
  int chosen_groups = 1;
  float epsilon = 0;
  bool scaled = false;
  bool has_shared = false;
  bool shared_gated = false;
  bool aligned = false;  // every row of logits starts on 16 bytes

  Routing() = default;
  explicit Routing(const Route& op);
  auto operator<=>(const Routing&) const = default;

  [[nodiscard]] bool ranks_by_score() const { return biased || groups > 1; }
  [[nodiscard]] int slots() const { return chosen + (has_shared ? 1 : 0); }
  /// Sets the arguments that the functions below read.
  static void pass(const Route& op, Args& args);
};

struct ChosenExpert {
  U32 id;
  F32 mix;
};

/// The lane's share of the argument "choice_bias", if there is one. It is constant, and so can be loaded early.
Vals<float> load_choice_bias(KernelBuilder& k, const Routing& routing);

/// Lane j gets slot j for the row at `logits`. Lanes from `routing.slots()` on get any id that exists, and any mix.
ChosenExpert choose_experts(KernelBuilder& k, const Routing& routing, Ptr<float> logits, const Vals<float>& bias);

}  // namespace bitmill::gpu
