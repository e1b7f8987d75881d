// Pairs whose expert is not on the card, and which the CPU multiplies while the link carries the other misses. One
// kernel posts their rows in pinned memory, and another waits there for the sums and finishes them as the matmul would.
#pragma once

#include <cstdint>

#include "gpu/kernels/plan.h"
#include "gpu/kernels/tiles/weights.h"

namespace bitmill::gpu {

/// In pinned memory. Each side writes its flag last.
struct Mailbox {
  static constexpr int kMostJobs = 16;
  static constexpr int kMostCols = 16384;
  static constexpr int kMostRows = 32768;

  // Written by the GPU.
  alignas(64) uint32_t posted;  // counts the posts
  uint32_t jobs;
  uint32_t stack[2];  // the address that `lower_post` was given
  uint32_t has_norm;
  float eps;
  uint32_t experts[kMostJobs];
  alignas(64) float gains[kMostCols];
  float inputs[kMostJobs][kMostCols];

  // Written by the host.
  alignas(64) uint32_t done;                     // the last post that it has answered
  alignas(64) float sums[kMostJobs][kMostRows];  // for each row of tiles, its 16 rows
};

struct Handoff {
  /// In the card's memory: the number of jobs, the number of posts, and each job's pair.
  static constexpr int64_t kJobBytes = 4 * (2 + Mailbox::kMostJobs);

  Mailbox* mailbox = nullptr;
  const float* share = nullptr;  // pinned: the part of the misses that the CPU should take
  std::byte* jobs = nullptr;
  Tensor mix;  // what the matmul gets in place of its own, with zeros for the jobs; absent if it has none

  explicit operator bool() const { return mailbox != nullptr; }
};

/// Whether the two kernels can stand in for the matmul on some of its pairs.
bool can_hand_off(const Matmul& op, const Segment& segment);

/// `op` has its own ids, and not those of the slots.
void lower_post(const Matmul& op, const Handoff& handoff, const void* stack, Plan& plan);
void lower_collect(const Matmul& op, const Segment& segment, const Handoff& handoff, Plan& plan);

}  // namespace bitmill::gpu
