// The kernels of the expert cache. One lists the experts that a matmul lacks, and another copies them, so the host
// never learns which experts were chosen and a step stays one graph.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/kernels/experts/handoff.h"
#include "gpu/kernels/plan.h"

namespace bitmill::gpu {

constexpr int64_t kMostCachedExperts = 1024;

/// Which experts of one stack are on the card. These are 32-bit words in its memory.
struct SlotTable {
  int64_t experts = 0;
  int64_t slots = 0;
  std::byte* held = nullptr;    // [slot]: its expert
  std::byte* ages = nullptr;    // [slot]: the lookups since it was last used
  std::byte* counts = nullptr;  // hits, misses, and the misses that the CPU took
};

/// Each is two words: from where, and to which place. A source counts through the host's experts and then the slots.
struct CopyList {
  static constexpr int64_t kBytes = 8 * kMostCachedExperts;

  std::byte* words = nullptr;
  int64_t count = 0;
};

/// One array of a stack, such as its tiles, with `bytes` for each expert.
struct ExpertArray {
  int64_t bytes = 0;
  const std::byte* on_host = nullptr;
  std::byte* in_slots = nullptr;
};

/// Gives each id a slot, taking the one longest unused for an expert that has none, and lists the copies into those.
/// There are no more ids than slots. An id out of range gets a slot out of range. `slot_ids` has no gaps.
/// With a `handoff`, its share of the misses, but never the last, become its jobs and get slot 0.
CopyList lower_lookup(const SlotTable& table, const Matmul& op, const Tensor& slot_ids, const Handoff& handoff,
                      std::byte* list, Plan& plan);

/// Lists the copies that put each expert of `ids`, or without them every expert, at its own place of a whole stack.
CopyList lower_list_stack(const SlotTable& table, const Tensor& ids, std::byte* list, Plan& plan);

void lower_copies(const SlotTable& table, const CopyList& list, const ExpertArray& array, std::byte* to, int64_t blocks,
                  Plan& plan);

}  // namespace bitmill::gpu
