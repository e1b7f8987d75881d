// Fits the context, the cache and the steps into the device's free memory.
#pragma once

#include <cstdint>

#include "engine/engine.h"
#include "engine/executor.h"
#include "engine/kv_pool.h"

namespace bitmill {

struct NetworkPlan {
  int64_t context = 0;
  StepLimits limits;
  PoolSize pool;
};

struct MemoryPlan {
  NetworkPlan model;
  NetworkPlan draft;  // if there is one
};

/// Throws for options out of range, and for sizes that were asked for and do not fit.
MemoryPlan plan_memory(const Device& device, const Network& network, const EngineOptions& options);
/// The free memory in which the context and the cache that `options` give just fit.
int64_t least_memory(const Device& device, const Network& network, EngineOptions options);

}  // namespace bitmill
