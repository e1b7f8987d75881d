// Decides where each weight of a model lies, from the sizes alone.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "ops/card.h"

namespace bitmill {

enum class Home {
  device,
  cached,  // experts in pinned host memory, with some of them on the card
  cpu,     // repacked in the host's memory
  file,    // the CPU reads the mapped file
};

struct WeightHome {
  Home home = Home::device;
  int64_t slots = 0;  // of cached experts
};

struct Placement {
  std::vector<WeightHome> homes;  // of each weight, in the order of `WeightStore::list`
  // These three are 0 if the model fits as it is.
  int64_t context = 0;  // that there is room for
  int64_t step_rows = 0;
  int64_t kept_free = 0;  // for the back end's scratch, beyond what the engine allows for

  [[nodiscard]] bool is_tight() const { return step_rows > 0; }
  [[nodiscard]] bool has(Home home) const;
  [[nodiscard]] bool uses_host() const { return has(Home::cached) || has(Home::cpu) || has(Home::file); }
};

/// What must fit beside the network's weights.
struct Demand {
  EngineOptions engine;    // its draft model stays whole on the device
  int64_t host_bytes = 0;  // that the host has available
};

/// Applies `--gpu-memory`, where 0 is no limit. It means nothing to a CPU.
void limit_gpu_memory(Device& device, int64_t bytes);

/// Throws `out_of_memory` if the device lacks room even with no weights on it.
Placement place_weights(Device& device, const Network& network, const Demand& demand);

/// Bytes of weights. Those of `cached` count under `pinned` too.
struct PlacedBytes {
  int64_t device = 0;
  int64_t cached = 0;
  int64_t pinned = 0;
  int64_t cpu = 0;
  int64_t file = 0;
};
PlacedBytes placed_bytes(const Placement& placement, const Network& network);

/// In one line.
std::string describe(const Placement& placement, const Network& network, const Device& device);

}  // namespace bitmill
