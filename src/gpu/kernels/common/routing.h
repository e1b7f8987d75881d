// The choice of experts for one token, by one warp.
#pragma once

#include <compare>

#include "gpu/lang/builder.h"
#include "ops/route.h"

namespace bitmill::gpu {

/// What a kernel bakes in about a `Route`. Part of a problem.
struct Routing {
  int experts = 0;
  int chosen = 0;
  bool sigmoid = false;
  bool renormalize = true;
  bool aligned = false;  // every row of logits starts on 16 bytes

  Routing() = default;
  explicit Routing(const Route& op);
  auto operator<=>(const Routing&) const = default;
};

struct ChosenExpert {
  U32 id;
  F32 mix;
};

/// Lane j gets the j-th best expert of the row at `logits`. Lanes from `routing.chosen` on get id 0 and any mix.
ChosenExpert choose_experts(KernelBuilder& k, const Routing& routing, Ptr<float> logits);

}  // namespace bitmill::gpu
